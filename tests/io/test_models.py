import dataclasses
import functools
import http
import io
import json
import os
import re
import zipfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest

import hipjax as hj
from hipjax.io.schema import SCHEMA
from hipjax.pyramid import Lifting, Step
from tests.helpers import assert_close, random_model, stack


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.hip"


def test_round_trip_is_exact(path, model, images):
    own = Lifting((Step("odd", (-0.3, -0.7)),), gain=np.sqrt(2))
    other = random_model(hj.Config(levels=2, labels=(3, 2), channels=2, pyramid=own, radius=2))
    saved = {"one": model, 2: [other, stack([model, model])], "stats": hj.e_step(model, images)}
    saved["free"] = hj.unconstrain(model)
    for value in saved.values():
        hj.save(path, value)
        loaded = hj.load(str(path))
        assert jax.tree.structure(loaded) == jax.tree.structure(value)
        assert_close(loaded, value, 0)
    hj.save(path, saved)
    assert list(hj.load(path)) == list(saved)
    assert os.listdir(path.parent) == [path.name]


def test_format_version_1_still_gives_the_same_density():
    model, image, log_prob = hj.load(Path(__file__).parents[1] / "formats" / "version1-model.npz")
    assert_close(hj.log_prob(model, image), log_prob)


def test_a_context_function_must_be_given_again(path):
    def corners(window):
        return window[::2, ::2].ravel()

    model = random_model(hj.Config(levels=1, context=corners))
    hj.save(path, model)
    assert hj.load(path, context=corners).config == model.config
    with pytest.raises(ValueError, match="its own context function, corners"):
        hj.load(path)
    with pytest.raises(ValueError, match="call for shapes"):
        hj.load(path, context=lambda window: window.ravel())


def test_a_newer_file_asks_for_an_upgrade(path):
    header = json.dumps({"format": "hipjax", "version": 3}).encode()
    with path.open("wb") as file:
        np.savez(file, header=np.frombuffer(header, np.uint8))
    with pytest.raises(ValueError, match=r"version 3.*Upgrade"):
        hj.load(path)


def test_damage_is_an_error_or_harmless(path, rng):
    model = random_model(hj.Config(levels=1, labels=2))
    hj.save(path, model)
    whole = path.read_bytes()
    for length in range(0, len(whole), 97):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match="damaged"):
            hj.load(path)
    errors = []
    for position in rng.integers(len(whole), size=400):
        damaged = bytearray(whole)
        damaged[position] ^= 1 << rng.integers(8)
        path.write_bytes(damaged)
        try:
            loaded = hj.load(path)
        except ValueError as error:
            errors.append(str(error))
        else:
            assert_close(loaded, model, 0)
    assert len(errors) > 200
    assert all("damaged" in error for error in errors)


def test_a_failed_save_keeps_the_old_file(monkeypatch, path, model):
    def fill_the_disk(file, **_):
        file.write(b"half")
        raise OSError("no space left")

    hj.save(path, model)
    with pytest.raises(TypeError, match="cannot save a set"):
        hj.save(path, {1})
    monkeypatch.setattr(np, "savez_compressed", fill_the_disk)
    with pytest.raises(OSError, match="no space"):
        hj.save(path, model)
    assert_close(hj.load(path), model, 0)
    assert os.listdir(path.parent) == [path.name]


def rewritten(path, change):
    """Replace the members of an archive by `change(name, data)`, with sound checksums."""
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, change(name, data))


def as_member(array):
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


class Trap:
    def __reduce__(self):
        return pytest.fail, ("the file ran code",)


def test_a_file_cannot_run_code_or_allocate_without_bound(path):
    huge = as_member(np.zeros((1,) * 9)).replace(
        b"1, 1, 1, 1, 1, 1, 1, 1, 1", b"9" * 12 + b"," + b" " * 12
    )
    for member in (as_member(np.array([Trap()])), huge):
        hj.save(path, np.zeros(3))
        rewritten(path, lambda name, data, new=member: data if name == "header.npy" else new)
        with pytest.raises(ValueError, match="damaged"):
            hj.load(path)
    hj.save(path, np.zeros(10**6))
    with pytest.raises(ValueError, match=r"unpack to 8,000,.* limit is 1,000,000"):
        hj.load(path, max_bytes=10**6)
    repeated = {"format": "hipjax", "version": 1, "content": {"list": [{"array": "array0"}] * 2}}
    header = as_member(np.frombuffer(json.dumps(repeated).encode(), np.uint8))
    rewritten(path, lambda name, data: header if name == "header.npy" else data)
    with pytest.raises(ValueError, match="used twice"):
        hj.load(path)


def test_fuzzed_headers_give_a_sound_model_or_an_error(path, rng):
    model = random_model(hj.Config.paper(levels=1, labels=2))
    hj.save(path, hj.io.Prepared(model, hj.io.Preparation(dtype="uint8")))
    whole, shapes, refused = path.read_bytes(), jax.tree.map(np.shape, model), 0
    with np.load(path) as archive:
        text = archive["header"].tobytes().decode()
    values = [m.span() for m in re.finditer(r'(?<=: )("\w*"|[-\w.]+|\{"array": "\w+"\})', text)]
    lies = ["null", "-1", "1e999", "999999999", '"x"', "[]", "{}", "[" * 9999, '{"tuple": [1]}']
    for _ in range(300):
        start, end = values[rng.integers(len(values))]
        lie = text[:start] + str(rng.choice(lies)) + text[end:]
        header = as_member(np.frombuffer(lie.encode(), np.uint8))
        path.write_bytes(whole)
        rewritten(path, lambda name, data, new=header: new if name == "header.npy" else data)
        try:
            loaded = hj.io.load_prepared(path)
        except ValueError as error:
            refused += str(path) in str(error)
        else:
            assert jax.tree.leaves(jax.tree.map(np.shape, loaded.fitted)) == jax.tree.leaves(shapes)
            assert isinstance(loaded.preparation.changes_images, bool)
    assert refused > 250


def test_the_field_tables_cover_every_field():
    for tag, record in SCHEMA.records.items():
        fields = getattr(record.type, "_fields", None) or record.type.__dataclass_fields__
        stored = {"stage" if x == "phase" else x for x in record.attributes.values()}
        given_again = {"weights", "function"} if tag == "Extractor" else set()
        assert stored == set(fields) - given_again, tag


@pytest.mark.parametrize(
    "value",
    [
        lambda: jax.random.split(jax.random.key(3), 2),
        lambda: jax.random.key(3, impl="rbg"),
        lambda: jnp.arange(6, dtype=jnp.bfloat16).reshape(2, 3).T,
        lambda: np.asarray(jnp.ones(2, jnp.float8_e4m3fn)),
        lambda: np.ma.array([[1, 2], [3, 4]], mask=[[0, 1], [0, 0]]),
        lambda: np.array([1 + 2j]),
        lambda: np.float32(2.5),
        lambda: b"HIPZ\0",
    ],
    ids=["keys", "rbg", "bfloat16", "float8", "masked", "complex", "scalar", "bytes"],
)
def test_what_is_accepted_comes_back_as_it_was(path, value):
    hj.save(path, {"x": (value := value())})
    again = hj.load(path)["x"]
    assert (type(again), repr(again)) == (type(value), repr(value))


def test_a_half_precision_model_comes_back(path, model, images):
    half = jax.tree.map(lambda x: x.astype(jnp.bfloat16), model)
    hj.save(path, half)
    assert_close(hj.log_prob(hj.load(path), images), hj.log_prob(half, images), 0)


def test_what_could_not_come_back_is_refused_before_the_old_file_is_touched(path, model):
    hj.save(path, 1)
    nested = functools.reduce(lambda x, _: [x], range(99), [])
    wrong = dataclasses.replace(model, transitions=model.transitions[1:])
    odd = np.array([None]), np.zeros(1, "i4,f4"), np.array(["2020"], "M8[Y]"), np.array([b"x"])
    for value in (*odd, nested, wrong, http.HTTPStatus.OK, ["x" * 2**24]):
        with pytest.raises((TypeError, ValueError), match="cannot save"):
            hj.save(path, value)
    assert hj.load(path) == 1


# Orbax still uses a name that JAX has deprecated.
@pytest.mark.filterwarnings("ignore:jax.sharding.SingleDeviceSharding:DeprecationWarning")
@pytest.mark.slow
def test_orbax_holds_the_state_of_training(tmp_path, key, images, config):
    phases = [hj.Gradient(steps=2, updates=2), hj.EM(steps=1)]
    model, history = hj.fit(key, images, config, 1, phases=phases)
    state = {"fit": (model, history), "optimiser": hj.init_optimiser(model)}
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", state)
        checkpointer.wait_until_finished()
        again = checkpointer.restore(tmp_path / "state", state)
    assert_close(again, state, 0)
    model, history = again["fit"]
    resumed = hj.fit(key, images, phases=phases, start=model, history=history)
    assert_close(resumed, hj.fit(key, images, config, phases=phases), 0)
