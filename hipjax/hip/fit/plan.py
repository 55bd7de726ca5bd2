"""`fit`, and its choice of phases."""

import dataclasses
from collections.abc import Sequence

from jax import Array
from jax.sharding import Mesh

from hipjax._core import devices
from hipjax.data.batch import Batch
from hipjax.data.inputs import Field, ImagesLike, infer_channels
from hipjax.data.streams import TrainingSet, first_images
from hipjax.hip import gates
from hipjax.hip.analysis import halo_of
from hipjax.hip.config import Config
from hipjax.hip.fit.phases import Growth, StepwiseEM
from hipjax.hip.fit.problem import Likelihood, is_adaptive
from hipjax.hip.fit.start import checked, init_from_stats, standardised
from hipjax.hip.model import Model, check_model
from hipjax.train.loop import Callback, History, Phase, resumed, train
from hipjax.train.phases import EM, Gradient

PIXELS_FOR_GATES = 2**19
"""With fewer pixels than this, gates learn little that holds elsewhere, and are not trained."""


def fit(
    key: Array,
    images: ImagesLike,
    config: Config | None = None,
    steps: int | None = None,
    *,
    phases: Sequence[Phase] | None = None,
    weights: Field = None,
    sizes: Field = None,
    missing: Field = None,
    tolerance: float = 1e-4,
    mesh: Mesh | None = None,
    start: Model | None = None,
    history: History | None = None,
    progress: bool = True,
    callback: Callback | None = None,
) -> tuple[Model, History]:
    """Train a model. This runs on the host; inside `jit` or `vmap`, use `init` and the steps.

    Args:
        key: seeds the start, and the noise that dequantises integer images.
        images: `[N, H, W]`, `[N, H, W, C]`, a list of single images of any sizes, or a stream.
            A stream is a re-iterable object, or a function that returns an iterator. It yields
            such arrays or lists, or `Batch`es of them, and is read once a step in constant memory.
        config: by default, `Config()`.
        steps: the most steps to take in this call. By default, as many as the phases have, with
            50 for `EM`.
        phases: what to do, in order, among `Growth`, `EM`, `StepwiseEM` and `Gradient`. By
            default: growth if the config grows; then, if it has gates and there is enough data for
            them, gradient training; otherwise EM.
        weights: `[N]`, how many times each image counts.
        sizes: `[N, 2]`, the true heights and widths of padded images.
        missing: booleans `[N, H, W]`, or a mask for each image of a list; true at no-data pixels.
        tolerance: `EM` stops when a step gains less than this many nats per value.
        mesh: from `jax.make_mesh`, to share the work among its devices. If it has several hosts,
            each calls `fit` with the same key and its own images, and all get the same model.
        start: a model to go on from.
        history: the history that came with `start`. With the same key, images and phases, the
            result is that of never having stopped.
        progress: whether work of more than a few seconds shows a bar on standard error.
        callback: called with the model and the history after each step, say to save them.
    """
    devices.check_mesh(mesh)
    data = Batch(images, sizes, missing, weights)
    first = first_images(data)
    if start is None:
        config = checked(config).resolved(infer_channels(first, checked(config).channels))
    else:
        check_model(start)
        if config is not None and config.resolved(start.config.channels) != start.config:
            raise ValueError(
                f"config: expected None or that of `start`, {start.config}, got {config}"
            )
        config = start.config
    tiles = TrainingSet(key, data, config.channels, halo_of(config), mesh, progress)
    model = resumed(start, history, lambda: standardised(tiles.total, config))
    problem = Likelihood(tiles, model, tolerance)
    if phases is None:
        began_afresh = start is None or (history is not None and history.afresh)
        phases = _usual_phases(model, problem, began_afresh)
    if start is None:
        model = _first_model(key, model, problem, phases)
        history = History(afresh=True)
    return train(
        phases, model, problem, steps, history=history, progress=progress, callback=callback
    )


def _first_model(key: Array, blank: Model, problem: Likelihood, phases: Sequence[Phase]) -> Model:
    """Its statistics come from the E-step that the phases will use, which compiles only once."""
    grows, descends = (any(isinstance(p, kind) for p in phases) for kind in (Growth, Gradient))
    if is_adaptive(blank):
        stats = problem.of_trees(
            blank, None if descends else blank.gates, problem.subsample().trees
        )[0]
    else:
        stats = problem.statistics(blank)
    model = init_from_stats(key, blank, stats, grows)
    if model.gates is None or descends:
        return model
    return dataclasses.replace(model, gates=gates.following_contrast(model.gates))


def _usual_phases(model: Model, problem: Likelihood, afresh: bool) -> list[Phase]:
    growth: list[Phase] = [Growth()] if afresh and model.config.grow else []
    if model.gates is None or problem.values < PIXELS_FOR_GATES * model.channels:
        return [*growth, EM()]
    return [*(growth or [StepwiseEM(steps=2)]), Gradient()] if afresh else [Gradient()]
