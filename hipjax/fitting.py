"""`fit`: the training loop applied to a HIP model."""

import dataclasses
from collections.abc import Callable
from typing import Any

from jax import Array

from hipjax.batch import Batch
from hipjax.hip import em
from hipjax.hip.config import Config
from hipjax.hip.model import Model, check_model
from hipjax.hip.start import from_batches, with_channels
from hipjax.numerics import total
from hipjax.status import Info
from hipjax.training.data import Batches, Source
from hipjax.training.loop import History, train


def fit(
    key: Array,
    images: Any,
    config: Config | None = None,
    steps: int = 50,
    *,
    weights: Any = None,
    sizes: Any = None,
    missing: Any = None,
    tolerance: float = 1e-4,
    start: Model | None = None,
    history: History | None = None,
    progress: bool = True,
    callback: Callable[[Model, History], object] | None = None,
) -> tuple[Model, History]:
    """Train a model by EM. This runs on the host; inside `jit` or `vmap`, use `init` and `em_step`.

    Args:
        key: seeds the start, and the noise that dequantises integer images.
        images: `[N, H, W]`, `[N, H, W, C]`, a list of single images of any sizes, or a stream.
            A stream is a re-iterable object, or a function that returns an iterator. It yields
            such arrays or lists, or `Batch`es of them, and is read once a step in constant memory.
        config: by default, `Config()`.
        steps: the most steps to take in this call.
        weights: `[N]`, how many times each image counts.
        sizes: `[N, 2]`, the true heights and widths of padded images.
        missing: booleans `[N, H, W]`, or a mask for each image of a list; true at no-data pixels.
        tolerance: stop when a step gains less than this many nats per value.
        start: a model to go on from.
        history: the history that came with `start`. With the same key and images, the result is
            that of never having stopped.
        progress: whether work of more than a few seconds shows a bar on standard error.
        callback: called with the model and the history after each step, say to save them.
    """
    source = Source(Batch(images, sizes, missing, weights))
    if start is None:
        if history is not None:
            raise ValueError("history: to resume, also pass the model that came with it as `start`")
        config = with_channels(config, source.first_images())
    else:
        check_model(start)
        if (
            config is not None
            and dataclasses.replace(config, channels=start.config.channels) != start.config
        ):
            raise ValueError(
                f"config: expected None or that of `start`, {start.config}, got {config}"
            )
        config = start.config
    batches = Batches(key, source, config.channels, progress)

    def step(model: Model, previous: float) -> tuple[Model, Info]:
        stats = total(em.statistics(model, batch) for batch in batches)
        return em.update(model, stats, previous, tolerance)

    model = from_batches(key, lambda: batches, config) if start is None else start
    return train(step, model, steps, history=history, progress=progress, callback=callback)
