"""Model files, for everything that hipjax fits."""

import os
from typing import Any

from hipjax._core import records
from hipjax._core.limits import MAX_MODEL_BYTES
from hipjax.features.extractor import Features
from hipjax.hip.context import Context
from hipjax.io.preparation import Preparation, Prepared
from hipjax.io.schema import SCHEMA, with_features


def save(path: str | os.PathLike[str], fitted: object) -> None:
    """Write anything that hipjax fitted, arrays and keys, or tuples, lists and dicts of them.

    The write is atomic, and what `load` could not give back is refused before it starts.
    """
    records.write(path, fitted, SCHEMA)


def load(
    path: str | os.PathLike[str],
    *,
    context: Context | None = None,
    features: Features = None,
    max_bytes: int = MAX_MODEL_BYTES,
) -> Any:
    """Read what `save` or a `hipjax` command wrote.

    A model that was trained on cropped or rescaled images comes as a `Prepared`, so that it is not
    given raw ones by mistake. A file holds no code, so a model with its own context function needs
    that again as `context`, and one with its own feature function as `features`. That may also name
    a folder with a network's weights, which otherwise come from the hub; any but those that the
    model was fitted with are refused. So is a file that would unpack to more than `max_bytes`.
    """
    prepared = load_prepared(path, context=context, features=features, max_bytes=max_bytes)
    return prepared if prepared.preparation.changes_images else prepared.fitted


def load_prepared(
    path: str | os.PathLike[str],
    *,
    context: Context | None = None,
    features: Features = None,
    max_bytes: int = MAX_MODEL_BYTES,
) -> Prepared:
    """`load`, always with the preparation; one that does nothing if the file has none."""
    content = records.read(path, with_features(features), max_bytes, context)
    return content if isinstance(content, Prepared) else Prepared(content, Preparation())
