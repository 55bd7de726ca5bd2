"""MSTAR's Phoenix chips: a text header, then big-endian float32 magnitude, then phase."""

import hashlib
import os
import re
from typing import BinaryIO

import numpy as np

from hipjax.io.formats import Pages, Plane, Window

LONGEST_HEADER = 2**16
_END = b"[EndofPhoenixHeader]"


def open_pages(file: BinaryIO) -> Pages:
    text, ended, _ = file.read(LONGEST_HEADER).partition(_END)
    if not ended:
        raise ValueError("its Phoenix header has no end")
    pairs = re.findall(r"^(\w+)=(.*)$", text.decode("latin-1"), re.MULTILINE)
    fields = {name: value.strip() for name, value in pairs}

    def number(name: str, default: str = "") -> int:
        if not re.fullmatch("[0-9]{1,12}", value := fields.get(name, default)):
            raise ValueError(f"its Phoenix header has no whole number for {name}")
        return int(value)

    height, width = number("NumberOfRows"), number("NumberOfColumns")
    start = number("PhoenixHeaderLength") + number("native_header_length", "0")
    size = file.seek(0, os.SEEK_END)
    if start < len(text) + len(_END) or size != start + 8 * height * width:
        raise ValueError(
            f"its Phoenix header calls for {start} bytes and then {height} x {width} float32 "
            f"magnitudes and phases, but it has {size} bytes"
        )

    def load(_: int, window: Window) -> Plane:
        file.seek(start)
        data = file.read()
        stated = fields.get("Chip_MD5_CheckSum")
        if stated and hashlib.md5(data, usedforsecurity=False).hexdigest() != stated.lower():
            raise ValueError("its pixels do not match the checksum in its Phoenix header")
        return np.frombuffer(data, ">f4").reshape(2, height, width, 1)[0][window], None

    return Pages((1, height, width, 1), 1, load, 2 * height * width, fields)
