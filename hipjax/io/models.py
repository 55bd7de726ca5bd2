"""Model files: an `.npz` archive of arrays, with a JSON header that says how they fit together."""

import dataclasses
import json
import os
import tokenize
import zipfile
import zlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hipjax import views
from hipjax.anomaly import detector
from hipjax.anomaly.detector import Detector
from hipjax.classify.calibration import Calibration
from hipjax.classify.classifier import Classifier
from hipjax.gates import Gates, Head, Layer
from hipjax.hip.config import Config
from hipjax.hip.context import Context, neighbourhood
from hipjax.hip.free import Free
from hipjax.hip.model import Model, Prior, Tables, blank
from hipjax.hip.statistics import Statistics
from hipjax.io.archive import Archive, Refusal
from hipjax.io.atomic import replacing
from hipjax.io.preparation import Preparation, Prepared
from hipjax.lifting import Lifting, Step
from hipjax.limits import MAX_MODEL_BYTES
from hipjax.poses import Poses
from hipjax.regression import Gaussians
from hipjax.status import Status
from hipjax.templates.mixture import Design, Mixture, skeleton
from hipjax.training.loop import History
from hipjax.views.model import Frame, Units, Views

FORMAT_VERSION = 1
LONGEST_HEADER = 2**24

# A file can name these records and no other code.
_RECORDS: dict[str, Any] = {
    record.__name__: record
    for record in (
        *(Config, Lifting, Step),
        *(Model, Gaussians, Gates, Head, Layer, Prior),
        *(History, Statistics, Tables, Free),
        *(Prepared, Preparation),
        *(Mixture, Design, Poses),
        *(Classifier, Calibration, Views, Frame, Units, Detector),
    )
}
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


def save(path: str | os.PathLike[str], fitted: Any) -> None:
    """Write anything that hipjax fitted, or tuples, lists and dicts of such things, atomically."""
    arrays: dict[str, Any] = {}
    header = {"format": "hipjax", "version": FORMAT_VERSION, "content": _encode(fitted, arrays)}
    with replacing(path) as file:
        np.savez_compressed(
            file, header=np.frombuffer(json.dumps(header).encode(), np.uint8), **arrays
        )


def load(
    path: str | os.PathLike[str],
    *,
    context: Context | None = None,
    max_bytes: int = MAX_MODEL_BYTES,
) -> Any:
    """Read what `save` or a `hipjax` command wrote.

    A model that was trained on cropped or rescaled images comes as a `Prepared`, so that it is not
    given raw ones by mistake. A file holds no code, so a model with its own context function needs
    that again as `context`. A file that would unpack to more than `max_bytes` is refused.
    """
    prepared = load_prepared(path, context=context, max_bytes=max_bytes)
    return prepared if prepared.preparation.changes_images else prepared.fitted


def load_prepared(
    path: str | os.PathLike[str],
    *,
    context: Context | None = None,
    max_bytes: int = MAX_MODEL_BYTES,
) -> Prepared:
    """`load`, always with the preparation; one that does nothing if the file has none."""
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
            content = _decode(header["content"], archive, context)
        except Refusal as error:
            raise ValueError(f"cannot load {path}: {error}") from None
        except _DAMAGE as error:
            raise ValueError(
                f"{path} is damaged, or is not a hipjax model file: {error}"
            ) from error
    return content if isinstance(content, Prepared) else Prepared(content, Preparation())


def _encode(value: Any, arrays: dict[str, Any]) -> Any:
    """JSON for `value`, in which all but plain numbers and strings are `{kind: content}`."""
    if isinstance(value, jax.Array | np.ndarray | np.generic) and not value.dtype.hasobject:
        arrays[name := f"array{len(arrays)}"] = np.asarray(value)
        return {"array" if isinstance(value, jax.Array) else "host_array": name}
    if isinstance(value, Status):
        return {"status": value.name}
    if value is None or isinstance(value, int | float | str):
        return value
    if type(value) in _RECORDS.values():
        fields = vars(value) if dataclasses.is_dataclass(value) else value._asdict()
        content = {k: _name(v) if k == "context" else _encode(v, arrays) for k, v in fields.items()}
        return {type(value).__name__: content}
    if type(value) in (tuple, list):
        return {type(value).__name__: [_encode(item, arrays) for item in value]}
    if type(value) is dict:
        return {"dict": [_encode(item, arrays) for item in value.items()]}
    raise TypeError(f"cannot save a {type(value).__name__}: expected something that hipjax fitted")


def _name(context: Context) -> dict[str, str | None]:
    return {
        "context": None if context is neighbourhood else getattr(context, "__name__", "unnamed")
    }


def _decode(value: Any, arrays: Archive, context: Context | None) -> Any:
    if isinstance(value, list):
        raise ValueError("its header has a list of no stated kind")
    if not isinstance(value, dict):
        return value
    [(kind, content)] = value.items()
    match kind:
        case "array":
            return jnp.asarray(arrays.take(content))
        case "host_array":
            return arrays.take(content)
        case "status":
            return Status[content]
        case "tuple" | "list" | "dict":
            container: Any = {"tuple": tuple, "list": list, "dict": dict}[kind]
            return container(_decode(item, arrays, context) for item in content)
        case "context":
            if content is not None and context is None:
                raise Refusal(
                    f"the model has its own context function, {content}. Pass it as `context`."
                )
            return neighbourhood if content is None else context
    record = _RECORDS[kind](**{k: _decode(v, arrays, context) for k, v in content.items()})
    if isinstance(record, Model):
        unit = jax.ShapeDtypeStruct((record.channels,), jnp.float32)
        _check_like(
            record, jax.eval_shape(blank, record.config, unit, unit), record.offset.shape[:-1]
        )
    if isinstance(record, Mixture):
        _check_like(
            record, skeleton(record.design, *record.filters.shape[-3:]), record.weights.shape[:-1]
        )
    if isinstance(record, Views):
        *stack, count = record.active.shape
        _check_like(record, views.model.skeleton(record.frame, count), tuple(stack))
    if isinstance(record, Classifier):
        _check_classifier(record)
    if isinstance(record, Detector):
        _check_like(record, detector.skeleton(record.model, len(record.scores)), ())
    if isinstance(record, Prepared) and not isinstance(record.preparation, Preparation):
        raise ValueError("its preparation is not one")
    return record


def _check_classifier(clf: Classifier) -> None:
    (classes,) = clf.priors.shape
    shapes = [(), (classes,), (3, classes), (3, classes), (), clf.calibration.memberships.shape[:1]]
    if (
        not isinstance(clf.densities, Model | Views)
        or type(clf.background) is not type(clf.densities)
        or {len(x) for x in jax.tree.leaves(clf.densities)} != {classes}
        or [x.shape for x in clf.calibration] != shapes
        or len(clf.names) not in (0, classes)
    ):
        raise ValueError("its classifier's parts do not fit together")


def _check_like(record: Any, template: Any, stack: tuple[int, ...]) -> None:
    leaves, structure = jax.tree.flatten(record)
    wanted: Any = jax.tree.structure(template)
    if wanted != structure or any(x.dtype.kind != "f" for x in leaves):
        raise ValueError("its model does not have the parts that its config calls for")
    expected = [stack + x.shape for x in jax.tree.leaves(template)]
    if (found := [x.shape for x in leaves]) != expected:
        raise Refusal(
            f"its config and context function call for shapes {expected}, but it holds {found}"
        )
