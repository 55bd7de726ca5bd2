"""Reading an `.npz` archive that may be damaged or may lie about its sizes."""

import math
import zipfile
from typing import BinaryIO

import numpy as np

KINDS_OF_ARRAY = "buifcU"


class Refusal(ValueError):
    """A sound file that cannot be loaded as asked."""


class Archive:
    """Hands out each array once, so that all of them together take at most `max_bytes`."""

    def __init__(self, file: BinaryIO, max_bytes: int):
        self._zip = zipfile.ZipFile(file)
        self._members = {info.filename: info for info in self._zip.infolist()}
        if (size := sum(info.file_size for info in self._members.values())) > max_bytes:
            raise Refusal(
                f"it claims to unpack to {size:,} bytes, and the limit is {max_bytes:,}. "
                "If it is that large, raise `max_bytes`."
            )

    def take(self, name: str, most: float = math.inf) -> np.ndarray:
        info = self._members.pop(f"{name}.npy", None)
        if info is None or info.file_size > most:
            raise ValueError(f"its member {name} is absent, too large, or used twice")
        # zipfile bounds the output of these two methods alone.
        if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError(f"its member {name} has an unknown compression")
        with self._zip.open(info) as member:
            if np.lib.format.read_magic(member) != (1, 0):
                raise ValueError(f"its member {name} has an unknown layout")
            shape, _, dtype = np.lib.format.read_array_header_1_0(member)
            size, bound = (math.prod(n or empty for n in shape) for empty in (0, 1))
            if member.tell() + size * dtype.itemsize != info.file_size or bound > 2**32:
                raise ValueError(f"its member {name} claims a shape {shape} that it does not hold")
            if dtype.kind not in KINDS_OF_ARRAY or not dtype.itemsize:
                raise ValueError(f"its member {name} holds {dtype}")
            member.seek(0)
            # This reads to the member's end, where zipfile compares the checksum.
            return np.lib.format.read_array(member, allow_pickle=False)
