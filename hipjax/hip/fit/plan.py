"""`fit`, and its choice of phases."""

import dataclasses
from collections.abc import Sequence

from jax import Array
from jax.sharding import Mesh

from hipjax._core import devices
from hipjax.data.batch import Batch
from hipjax.data.buckets import Halo
from hipjax.data.inputs import Field, ImagesLike, infer_channels
from hipjax.data.streams import TrainingSet, first_images
from hipjax.hip import gates
from hipjax.hip.analysis import halo_of
from hipjax.hip.config import WITHOUT_EXTRAS, Config
from hipjax.hip.fit import branches, survey
from hipjax.hip.fit.phases import Growth, StepwiseEM
from hipjax.hip.fit.pools import TEACHING
from hipjax.hip.fit.problem import Likelihood, is_adaptive
from hipjax.hip.fit.start import checked, init_from_branches, init_from_stats
from hipjax.hip.fit.stopping import EarlyStopping
from hipjax.hip.model import Model, check_model
from hipjax.train.loop import Callback, History, Phase, resumed, train
from hipjax.train.phases import EM, Gradient

_STORED_PLANS: dict[tuple[str, ...], list[Phase]] = {
    ("em",): [EM()],
    ("gradient",): [Gradient()],
    ("growth", "em"): [Growth(), EM()],
    ("growth", "gradient"): [Growth(), Gradient()],
    ("stepwise", "gradient"): [StepwiseEM(steps=2), Gradient()],
}
"""The default plans that a checkpoint of format 1 may be in the middle of."""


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
        phases: what to do, in order, among `Growth`, `EM`, `StepwiseEM`, `Gradient` and
            `EarlyStopping`. By default: growth if the config grows; then `EarlyStopping` if it has
            gates, with shifts and without, and otherwise EM.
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
        config = checked(config)
        config = dataclasses.replace(config, channels=infer_channels(first, config.channels))
    else:
        check_model(start)
        if config is not None and not _describes(config, start.config):
            raise ValueError(
                f"config: expected None or that of `start`, {start.config}, got {config}"
            )
        config = start.config
    margin, step = halo_of(config.resolved(config.channels))  # A shift takes up to one more step.
    tiles = TrainingSet(key, data, config.channels, Halo(margin + step, step), mesh, progress)

    model = resumed(start, history, lambda: survey.blank_for(config, tiles))
    problem = Likelihood(tiles, model, tolerance)
    if phases is None:
        phases = _usual_phases(
            model.config, History(afresh=start is None) if history is None else history
        )
    if start is None:
        model = _first_model(key, model, problem, phases)
        history = History(afresh=True)
    return train(
        phases, model, problem, steps, history=history, progress=progress, callback=callback
    )


def _first_model(key: Array, blank: Model, problem: Likelihood, phases: Sequence[Phase]) -> Model:
    """Its statistics come from the E-step that the phases will use, which compiles only once."""
    if phases and isinstance(phases[0], EarlyStopping):
        pool = problem.split_pool(0, phases[0].shifts)
        batches = branches.draw(problem.random(6), blank, pool, TEACHING)
        return init_from_branches(key, blank, pool.trees, batches, problem.values)
    grows, descends = (
        any(isinstance(p, kind) for p in phases) for kind in (Growth, Gradient | EarlyStopping)
    )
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


def _usual_phases(config: Config, history: History) -> list[Phase]:
    growth: list[Phase] = [Growth()] if history.afresh and config.grow else []
    if config.gates is None:
        return [*growth, EM()]
    if history.plan in _STORED_PLANS and _lacks_extras(config):
        return _STORED_PLANS[history.plan]
    if config.position:
        return [*growth, EarlyStopping(shifts=False, steps=30)]
    return [*growth, EarlyStopping(), EarlyStopping(shifts=False, steps=18, rate=8e-3)]


def _describes(config: Config, stored: Config) -> bool:
    """Whether `fit` could have made `stored` of `config`, now or under the defaults of format 1."""
    is_open = {name for name, x in vars(config).items() if x is None and name != "gates"}
    is_open |= {"grow"} if config.grow == "auto" else set()
    is_open |= {"gates"} if config.gates == "auto" and stored.gates is not None else set()
    if _lacks_extras(stored):
        is_open |= {x for x in WITHOUT_EXTRAS if getattr(config, x) == getattr(Config(), x)}
    asked = {name: x for name, x in vars(config).items() if name not in is_open}
    return dataclasses.replace(stored, **asked) == stored


def _lacks_extras(config: Config) -> bool:
    return dataclasses.replace(config, **WITHOUT_EXTRAS) == config
