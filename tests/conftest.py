import gc
import os

import jax
import numpy as np
import pytest
from skimage import data

import hipjax as hj
from hipjax._core import programs
from hipjax.cli import main, runtime
from hipjax.data import buckets

# Most tests compile much and compute little, so the compiler's optimisation is off unless a test
# asks to be `optimised`. With XLA_FLAGS set, even to nothing, all use the compiler as users do.
IS_QUICK = "XLA_FLAGS" not in os.environ or "JAX_DISABLE_MOST_OPTIMIZATIONS" in os.environ
if IS_QUICK:
    os.environ["XLA_FLAGS"] = "--xla_cpu_parallel_codegen_split_count=1"
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"  # For the processes that tests start.
    jax.config.update("jax_disable_most_optimizations", True)

# Unoptimised code is slow on padding, so it gets small tiles unless a test asks for `usual_tiles`.
USUAL_TILES = {"SIDE": buckets.SIDE, "VALUES": buckets.VALUES}
if IS_QUICK:
    buckets.SIDE, buckets.VALUES = 128, 128**2

# Tracing makes millions of lasting objects, each with its source location.
gc.set_threshold(100_000)
jax.config.update("jax_traceback_in_locations_limit", 0)

# Users may run under these, so hipjax must not lean on implicit promotion.
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def key():
    return jax.random.key(0)


@pytest.fixture(scope="module", autouse=True)
def _few_programs():
    """The tests' own programs pile up, and make each compilation slower."""
    if programs.memory_maps() > 12_000:
        jax.clear_caches()


@pytest.fixture
def optimised():
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", IS_QUICK)


@pytest.fixture
def usual_tiles(monkeypatch):
    for name, value in USUAL_TILES.items():
        monkeypatch.setattr(buckets, name, value)


@pytest.fixture
def float64():
    with jax.enable_x64():
        yield


@pytest.fixture(scope="session")
def photographs():
    """Six 32x32 pieces of a photograph, as 8-bit integers."""
    camera = data.camera()
    corners = [(20, 20), (100, 200), (150, 260), (300, 280), (400, 100), (420, 400)]
    return np.stack([camera[y : y + 32, x : x + 32] for y, x in corners])


@pytest.fixture(scope="session")
def images(photographs):
    """The same pieces as continuous values."""
    noise = np.random.default_rng(1).uniform(-0.5, 0.5, photographs.shape)
    return (photographs + noise).astype(np.float32)


@pytest.fixture(scope="session")
def config():
    return hj.Config.paper(levels=3, labels=4)


@pytest.fixture(scope="session")
def model(key, images, config):
    return hj.fit(key, images, config, steps=5)[0]


@pytest.fixture
def compilations():
    """A list that gains an entry whenever XLA compiles something."""
    events = []

    def record(event, _duration, **_):
        if event == "/jax/core/compile/backend_compile_duration":
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(record)
    yield events
    jax.monitoring.unregister_event_duration_listener(record)


@pytest.fixture
def hipjax(capsys, monkeypatch, tmp_path):
    """Runs a command in a fresh folder, and returns its status, output and messages."""
    monkeypatch.chdir(tmp_path)
    # Without the compilation cache, which is a setting of the whole process.
    monkeypatch.setattr(runtime, "start", lambda seed=0: jax.random.key(seed))

    def run(*arguments):
        status = main([str(argument) for argument in arguments])
        return status, *capsys.readouterr()

    return run
