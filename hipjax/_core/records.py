"""The model file: an `.npz` archive of arrays, and a JSON header on how they fit together."""

import json
import os
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from hipjax._core.archive import KINDS_OF_ARRAY, Archive, Refusal
from hipjax._core.atomic import replacing
from hipjax._core.status import Status

FORMAT_VERSION = 2
LONGEST_HEADER, DEEPEST = 2**24, 64

type Json = Any
_CONTAINERS: dict[str, type] = {"tuple": tuple, "list": list, "dict": dict}
_DAMAGE = (
    *(zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, LookupError, TypeError),
    *(ValueError, AttributeError, ArithmeticError, SyntaxError, tokenize.TokenError),
)


class Record(NamedTuple):
    """How one class is stored. Its tag and stored names never change, whatever the code calls it.

    Attributes:
        fields: the stored names, with spaces between; `stored=attribute` where the two differ.
        check: raises if a record is malformed.
        build: makes one from its attributes, if the class itself does not. A file may lack a field.
    """

    type: type
    fields: str
    check: Callable[[Any], None] | None = None
    build: Callable[..., object] | None = None

    @property
    def attributes(self) -> dict[str, str]:
        return {x.partition("=")[0]: x.rpartition("=")[2] for x in self.fields.split()}


class Schema(NamedTuple):
    """All that a file can name: records and built-in context functions, each by its tag."""

    records: Mapping[str, Record]
    functions: Mapping[str, Callable[..., object]]


def write(path: str | os.PathLike[str], value: object, schema: Schema) -> None:
    """Whatever `read` could not give back is refused before the file is touched."""
    arrays: dict[str, Any] = {}
    content = _encode(value, arrays, schema, DEEPEST)
    header = json.dumps({"format": "hipjax", "version": FORMAT_VERSION, "content": content})
    if len(header) >= LONGEST_HEADER - 128:
        raise ValueError("cannot save so many plain numbers or strings. Put them in arrays.")
    with replacing(path) as file:
        np.savez_compressed(file, header=np.frombuffer(header.encode(), np.uint8), **arrays)


def read(
    path: str | os.PathLike[str],
    schema: Schema,
    max_bytes: int,
    context: Callable[..., object] | None = None,
    as_numpy: bool = False,
) -> Any:
    """With `as_numpy`, even JAX's arrays are left as NumPy's."""
    with open(path, "rb") as file:
        try:
            archive = Archive(file, max_bytes)
            header = json.loads(archive.take("header", LONGEST_HEADER).tobytes())
            if header["format"] != "hipjax":
                raise ValueError(f"its format is {header['format']!r}")
            if header["version"] > FORMAT_VERSION:
                raise Refusal(
                    f"it has format version {header['version']}, and this hipjax reads up to "
                    f"{FORMAT_VERSION}. Upgrade hipjax."
                )
            return _Reader(archive, schema, context, as_numpy).decode(header["content"])
        except Refusal as error:
            raise ValueError(f"cannot load {path}: {error}") from None
        except _DAMAGE as error:
            raise ValueError(
                f"{path} is damaged, or is not a hipjax model file: {error}"
            ) from error


def _encode(value: Any, arrays: dict[str, np.ndarray], schema: Schema, depth: int) -> Json:
    """JSON for `value`, in which all but plain numbers and strings are `{tag: content}`."""

    def inner(item: object) -> Json:
        return _encode(item, arrays, schema, depth - 1)

    if not depth:
        raise ValueError(f"cannot save what is nested more than {DEEPEST} deep")
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Status):
        return {"status": value.name}
    if type(value) in _CONTAINERS.values():
        items = value.items() if isinstance(value, dict) else value
        return {type(value).__name__: list(map(inner, items))}
    if isinstance(value, bytes):
        return {"bytes": _member(np.frombuffer(value, np.uint8), arrays)}
    if isinstance(value, np.ma.MaskedArray):
        return {"masked": [inner(value.data), inner(np.ma.getmaskarray(value))]}
    if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        return {"key": [str(jax.random.key_impl(value)), inner(jax.random.key_data(value))]}
    for tag, kind in {"array": jax.Array, "host_array": np.ndarray, "scalar": np.generic}.items():
        if isinstance(value, kind):
            return {tag: _member(np.asarray(value), arrays)}
    for tag, record in schema.records.items():
        if type(value) is record.type:
            try:
                (record.check or id)(value)
            except _DAMAGE as error:
                raise ValueError(f"cannot save this {tag}: {error}") from error
            fields = {k: getattr(value, name) for k, name in record.attributes.items()}
            return {
                tag: {
                    k: _name(x, schema) if k == "context" else inner(x) for k, x in fields.items()
                }
            }
    raise TypeError(f"cannot save a {type(value).__name__}: expected something that hipjax fitted")


def _member(array: np.ndarray, arrays: dict[str, np.ndarray]) -> Json:
    """A new member's name. NumPy's format lacks types such as bfloat16, whose bits are kept."""
    name = f"array{len(arrays)}"
    if array.dtype.kind in KINDS_OF_ARRAY and array.dtype.isbuiltin != 2:
        arrays[name] = array
        return name
    if array.dtype.isbuiltin != 2 or not hasattr(jnp, array.dtype.name):
        raise TypeError(f"cannot save an array of {array.dtype}: expected numbers or text")
    arrays[name] = array.view(f"u{array.itemsize}")
    return [name, array.dtype.name]


def _name(function: object, schema: Schema) -> Json:
    known = ({tag: None} for tag, own in schema.functions.items() if own is function)
    return next(known, {"context": getattr(function, "__name__", "unnamed")})


class _Reader(NamedTuple):
    archive: Archive
    schema: Schema
    context: Callable[..., object] | None
    as_numpy: bool

    def decode(self, value: Json) -> Any:
        if isinstance(value, list):
            raise ValueError("its header has a list of no stated kind")
        if not isinstance(value, dict):
            return value
        [(tag, content)] = value.items()
        match tag:
            case "array" if not self.as_numpy:
                return jnp.asarray(self.member(content))
            case "array" | "host_array":
                return self.member(content)
            case "scalar":
                return self.member(content)[()]
            case "bytes":
                return self.member(content).tobytes()
            case "masked":
                return np.ma.MaskedArray(*map(self.decode, content))
            case "key":
                return jax.random.wrap_key_data(self.decode(content[1]), impl=content[0])
            case "status":
                return Status[content]
            case "tuple" | "list" | "dict":
                return _CONTAINERS[tag](map(self.decode, content))
            case "context" if content is not None:
                if self.context is None:
                    raise Refusal(
                        f"the model has its own context function, {content}. Pass it as `context`."
                    )
                return self.context
            case _ if tag in self.schema.functions:
                return self.schema.functions[tag]
        kind = self.schema.records[tag]
        fields = {kind.attributes[name]: self.decode(x) for name, x in content.items()}
        record = (kind.build or kind.type)(**fields)
        (kind.check or id)(record)
        return record

    def member(self, content: Json) -> np.ndarray:
        if isinstance(content, str):
            return self.archive.take(content)
        if (dtype := jnp.dtype(content[1])).isbuiltin != 2:
            raise ValueError(f"it names the type {dtype}")
        return self.archive.take(content[0]).view(dtype)


def check_like(record: PyTree, template: PyTree, stack: tuple[int, ...] = ()) -> None:
    """Raise unless `record` is a `stack` of float pytrees shaped like `template`."""
    leaves, structure = jax.tree.flatten(record)
    wanted: object = jax.tree.structure(template)
    if wanted != structure or not all(jnp.issubdtype(x.dtype, jnp.floating) for x in leaves):
        raise ValueError("its model does not have the parts that its config calls for")
    expected = [stack + x.shape for x in jax.tree.leaves(template)]
    if (found := [x.shape for x in leaves]) != expected:
        raise Refusal(
            f"its config and context function call for shapes {expected}, but it holds {found}"
        )
