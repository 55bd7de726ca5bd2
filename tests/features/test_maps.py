import dataclasses
import shutil

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from scipy import signal
from skimage import data

import hipjax as hj
from hipjax.data.batch import Planes
from hipjax.features import backbones, extractor, filters
from tests.helpers import assert_close, slow

IMAGE = np.float32(data.camera()[100:141, 200:237])


def found(own, planes, purpose):
    return jax.jit(lambda *x: [s.values for s in extractor.maps(*x, purpose)])(own, planes)


@pytest.mark.parametrize(
    ("features", "purpose"),
    [(None, "local"), (None, "texture"), ("resnet18", "texture"), slow("dinov2", "local")],
)
def test_padding_changes_no_map(features, purpose):
    own = extractor.extractor_for(features, [IMAGE], None)
    wide = np.pad(IMAGE, [(0, 23), (0, 43)])[None, None]
    both = jax.jit(lambda own, *each: [found(own, x, purpose) for x in each])(
        own, Planes(IMAGE[None, None]), Planes(wide, np.array([IMAGE.shape], np.int32))
    )
    for plain, padded in zip(*both, strict=True):
        assert_close(padded[:, : plain.shape[1], : plain.shape[2]], plain, 2e-3)


def test_the_finest_energies_are_mean_differences():
    # Periodic, so that the cells' slight blur mixes equal values.
    image = np.tile(IMAGE[:8, :8] / 50, (6, 6))
    maps = jax.jit(filters.texture)(0.0, Planes(image[None, None]))[0]
    energies = np.exp(maps[0, 3, 3, :12].reshape(3, 4)) - 0.002
    for number, step in enumerate(filters.DIRECTIONS):
        ahead, behind = (np.roll(image, np.multiply(step, sign), (0, 1)) for sign in (-1, 1))
        bend = 0.7 * (2 * image - ahead - behind)
        expected = abs(ahead - behind).mean(), bend.clip(0).mean(), (-bend).clip(0).mean()
        assert_close(energies[:, number], np.array(expected), 1e-4)


def resnet_in_numpy(weights, image):
    """Channels first, in float64, straight from the stored weights."""

    def layer(x, conv, norm, step=1):
        kernel = weights[f"{conv}.weight"].astype(float)
        side = kernel.shape[-1]
        wide = np.pad(x, [(0, 0), (side // 2,) * 2, (side // 2,) * 2])
        windows = np.lib.stride_tricks.sliding_window_view(wide, (side, side), (1, 2))
        y = np.tensordot(kernel, windows[:, ::step, ::step], ([1, 2, 3], [0, 3, 4])).T
        y = (y - weights[f"{norm}.running_mean"]) / np.sqrt(weights[f"{norm}.running_var"] + 1e-5)
        return (y * weights[f"{norm}.weight"] + weights[f"{norm}.bias"]).T

    x = layer(np.stack([image] * 3), "conv1", "bn1", 2).clip(0)
    x = np.stack([signal.order_filter(plane, np.ones((3, 3)), 8)[::2, ::2] for plane in x])
    for at in (f"layer{stage}.{block}" for stage in (1, 2, 3) for block in (0, 1)):
        step = 2 if f"{at}.downsample.0.weight" in weights else 1
        skip = layer(x, f"{at}.downsample.0", f"{at}.downsample.1", 2) if step == 2 else x
        inner = layer(x, f"{at}.conv1", f"{at}.bn1", step).clip(0)
        x = (skip + layer(inner, f"{at}.conv2", f"{at}.bn2")).clip(0)
    return np.moveaxis(x, 0, -1)


@pytest.fixture
def folder(tmp_path):
    backbones.load("resnet18")
    kept = huggingface_hub.try_to_load_from_cache("timm/resnet18.a1_in1k", backbones.FILE)
    return shutil.copyfile(kept, tmp_path / backbones.FILE).parent


def test_resnet_agrees_with_numpy(folder):
    own = extractor.extractor_for(folder, [IMAGE], None)
    weights = safetensors.numpy.load_file(folder / backbones.FILE)
    expected = resnet_in_numpy(weights, (IMAGE - IMAGE.mean()) / IMAGE.std())
    assert_close(found(own, Planes(IMAGE[None, None]), "local")[1][0] ** 2, expected, 1e-4)


def test_a_file_names_its_weights_and_refuses_others(folder):
    own = extractor.extractor_for("resnet18", [IMAGE], None)
    hj.save(path := folder / "a.npz", own)
    assert path.stat().st_size < 4000
    assert_close(hj.load(path, features=folder), own, 0)
    weights = safetensors.numpy.load_file(folder / backbones.FILE)
    weights["bn1.bias"] = weights["bn1.bias"] + np.float32(1e-3)
    safetensors.numpy.save_file(weights, folder / backbones.FILE)
    with pytest.raises(ValueError, match=f"SHA-256 is {own.identity}"):
        hj.load(path, features=folder)
    (folder / backbones.FILE).write_bytes(b"cut short")
    with pytest.raises(ValueError, match="damaged"):
        hj.load(path, features=folder)
    hj.save(path, dataclasses.replace(own, name="function", identity="edges"))
    with pytest.raises(ValueError, match="own feature function, edges"):
        hj.load(path)


def test_mistakes():
    with pytest.raises(ValueError, match="or a folder that holds"):
        extractor.extractor_for("resnet19", [IMAGE], None)
    with pytest.raises(ValueError, match="grey or RGB"):
        extractor.extractor_for("resnet18", [np.dstack([IMAGE] * 5)], 5)
    first = extractor.extractor_for(lambda x: jnp.stack([x[:, ::8, ::8]] * 64, 1), [IMAGE], None)
    with pytest.raises(ValueError, match="with the depth last"):
        found(first, Planes(IMAGE[None, None]), "local")
