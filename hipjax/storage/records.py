"""The model file: an `.npz` archive of arrays, and a JSON header on how they fit together."""

import dataclasses
import json
import os
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from hipjax.gates import Gates, Head, Layer
from hipjax.hip.config import Config
from hipjax.hip.context import Context, contrasts, neighbourhood
from hipjax.hip.model import Model, Prior, blank
from hipjax.lifting import Lifting, Step
from hipjax.regression import Gaussians
from hipjax.status import Status
from hipjax.storage.archive import Archive, Refusal
from hipjax.storage.atomic import replacing

FORMAT_VERSION = 1
LONGEST_HEADER = 2**24

Kinds: TypeAlias = Mapping[type, Callable[[Any], None] | None]
"""The records that a file may name, each with what raises if one is malformed."""

_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    OSError,
    RuntimeError,
    LookupError,
    TypeError,
    ValueError,
    AttributeError,
    ArithmeticError,
    SyntaxError,
    tokenize.TokenError,
)


def write(path: str | os.PathLike[str], value: Any, kinds: Kinds) -> None:
    arrays: dict[str, Any] = {}
    content = _encode(value, arrays, kinds)
    header = json.dumps({"format": "hipjax", "version": FORMAT_VERSION, "content": content})
    with replacing(path) as file:
        np.savez_compressed(file, header=np.frombuffer(header.encode(), np.uint8), **arrays)


def read(
    path: str | os.PathLike[str],
    kinds: Kinds,
    max_bytes: int,
    context: Context | None = None,
    on_host: bool = False,
) -> Any:
    with open(path, "rb") as file:
        try:
            archive = Archive(file, max_bytes, on_host)
            header = json.loads(archive.take("header", LONGEST_HEADER).tobytes())
            if header["format"] != "hipjax":
                raise ValueError(f"its format is {header['format']!r}")
            if header["version"] > FORMAT_VERSION:
                raise Refusal(
                    f"it has format version {header['version']}, and this hipjax reads up to "
                    f"{FORMAT_VERSION}. Upgrade hipjax."
                )
            return _decode(header["content"], archive, kinds, context)
        except Refusal as error:
            raise ValueError(f"cannot load {path}: {error}") from None
        except _DAMAGE as error:
            raise ValueError(
                f"{path} is damaged, or is not a hipjax model file: {error}"
            ) from error


def _encode(value: Any, arrays: dict[str, Any], kinds: Kinds) -> Any:
    """JSON for `value`, in which all but plain numbers and strings are `{kind: content}`."""
    if isinstance(value, jax.Array | np.ndarray | np.generic) and not value.dtype.hasobject:
        arrays[name := f"array{len(arrays)}"] = np.asarray(value)
        return {"array" if isinstance(value, jax.Array) else "host_array": name}
    if isinstance(value, Status):
        return {"status": value.name}
    if value is None or isinstance(value, int | float | str):
        return value
    if type(value) in kinds:
        fields = vars(value) if dataclasses.is_dataclass(value) else value._asdict()
        content = {
            k: _name(v) if k == "context" else _encode(v, arrays, kinds) for k, v in fields.items()
        }
        return {type(value).__name__: content}
    if type(value) in (tuple, list):
        return {type(value).__name__: [_encode(item, arrays, kinds) for item in value]}
    if type(value) is dict:
        return {"dict": [_encode(item, arrays, kinds) for item in value.items()]}
    raise TypeError(f"cannot save a {type(value).__name__}: expected something that hipjax fitted")


def _name(context: Context) -> dict[str, str | None]:
    if context is contrasts:
        return {"contrasts": None}
    return {
        "context": None if context is neighbourhood else getattr(context, "__name__", "unnamed")
    }


def _decode(value: Any, arrays: Archive, kinds: Kinds, context: Context | None) -> Any:
    if isinstance(value, list):
        raise ValueError("its header has a list of no stated kind")
    if not isinstance(value, dict):
        return value
    [(kind, content)] = value.items()
    match kind:
        case "array" if not arrays.on_host:
            return jnp.asarray(arrays.take(content))
        case "array" | "host_array":
            return arrays.take(content)
        case "status":
            return Status[content]
        case "tuple" | "list" | "dict":
            container: Any = {"tuple": tuple, "list": list, "dict": dict}[kind]
            return container(_decode(item, arrays, kinds, context) for item in content)
        case "contrasts":
            return contrasts
        case "context":
            if content is not None and context is None:
                raise Refusal(
                    f"the model has its own context function, {content}. Pass it as `context`."
                )
            return neighbourhood if content is None else context
    named = {record.__name__: record for record in kinds}[kind]
    record = named(**{k: _decode(v, arrays, kinds, context) for k, v in content.items()})
    if check := kinds[named]:
        check(record)
    return record


def check_like(record: Any, template: Any, stack: tuple[int, ...] = ()) -> None:
    """Raise unless `record` is a `stack` of float pytrees shaped like `template`."""
    leaves, structure = jax.tree.flatten(record)
    wanted: Any = jax.tree.structure(template)
    if wanted != structure or any(x.dtype.kind != "f" for x in leaves):
        raise ValueError("its model does not have the parts that its config calls for")
    expected = [stack + x.shape for x in jax.tree.leaves(template)]
    if (found := [x.shape for x in leaves]) != expected:
        raise Refusal(
            f"its config and context function call for shapes {expected}, but it holds {found}"
        )


def _check_model(model: Model) -> None:
    unit = jax.ShapeDtypeStruct((model.channels,), jnp.float32)
    check_like(model, jax.eval_shape(blank, model.config, unit, unit), model.offset.shape[:-1])


HIP: Kinds = {
    Model: _check_model,
    **dict.fromkeys([Config, Lifting, Step, Gaussians, Gates, Head, Layer, Prior]),
}
