import dataclasses
import shutil
import struct
import zlib

import jax
import numpy as np
import pytest
from skimage import data

import hipjax as hj
from hipjax import priors
from hipjax.codec import compress, decompress, fixed, parts, predictor, symbols

GREY, COLOUR = data.camera()[100:161, 200:275], data.astronaut()[100:133, 200:240]
GRAIN = np.random.default_rng(0).integers(0, 200, GREY.shape)


def sealed(body):
    return bytes(body) + struct.pack("<I", zlib.crc32(body))


@pytest.mark.parametrize(
    "image",
    [
        GREY,
        COLOUR,
        GREY[..., None],
        np.dstack([COLOUR, np.full(COLOUR.shape[:2], 255, np.uint8)]),
        np.dstack([GREY, GREY[::-1]]),
        (GREY * np.uint16(255) + GRAIN).astype(">u2"),
        COLOUR * np.uint16(257),
        (GREY.astype(int) * 256 - 32768).astype(np.int16),
        (GREY.astype(int) - 128).astype(np.int8),
        GREY.astype(np.int64) + 2**40,
        GREY > 100,
        np.indices((20, 21)).sum(0).astype(np.uint16) % 2 * 65535,
        np.zeros((40, 40), np.uint8),
        GREY[:1, :1],
        GREY[:1],
        GREY[:, :1],
        GREY.T[::-1],
    ],
)
def test_round_trip(image):
    decoded = decompress(compress(image))
    assert decoded.dtype == image.dtype.newbyteorder("=")
    np.testing.assert_array_equal(decoded, image, strict=image.dtype.isnative)


@pytest.mark.parametrize("seed", range(6))
def test_the_error_is_within_its_bound_on_any_size(seed):
    rng = np.random.default_rng(seed)
    image = (GREY * np.uint16(257) if seed % 2 else GREY)[: rng.integers(1, 40), rng.integers(70) :]
    bound = int(rng.integers(1, 9)) * (300 if seed % 2 else 1)
    assert abs(decompress(compress(image, max_error=bound)).astype(int) - image).max() <= bound


def test_sizes():
    assert len(compress(GREY, max_error=2)) < 0.7 * len(compress(GREY))
    assert len(compress(np.dstack([GREY] * 3))) == len(compress(GREY))
    assert len(compress(data.camera()[:128] * np.uint16(257))) < 1.1 * len(
        compress(data.camera()[:128])
    )
    for dtype in (np.uint8, np.uint16):
        noise = np.random.default_rng(0).integers(np.iinfo(dtype).max + 1, size=(70, 70))
        assert len(compress(noise.astype(dtype))) <= 1.01 * noise.astype(dtype).nbytes + 60


def test_the_length_is_near_the_density(key):
    image = data.camera()[250:442, 200:392]
    bound = hj.bits_per_dim(key, hj.pretrained("natural-grey"), image)
    assert 8 * len(compress(image)) / image.size == pytest.approx(float(bound), rel=0.025)


def test_a_prior_of_ones_own(key, tmp_path):
    brick = data.brick()
    prior = hj.fit(key, brick[None, :256, :256], hj.Config.paper(3, 4), steps=4)[0]
    image = brick[256:384, :128]
    stream = compress(image, prior=prior)
    bound = float(hj.bits_per_dim(key, prior, image))
    assert 8 * len(stream) / image.size == pytest.approx(bound, rel=0.06)
    hj.save(tmp_path / "prior.npz", prior)
    np.testing.assert_array_equal(decompress(stream, prior=hj.load(tmp_path / "prior.npz")), image)
    for wrong in (None, hj.rescale(prior, 1.0, 1.0)):
        with pytest.raises(ValueError, match="made with the prior"):
            decompress(stream, prior=wrong)


def test_no_probability_is_rounded(monkeypatch):
    """Wider floats round differently if at all, and go round BLAS."""
    image = (GREY * np.uint16(255) + GRAIN).astype(np.uint16)[:24, :24]
    image[::7, ::5], image[3::7, 2::5] = 65535, 0
    wild = hj.rescale(hj.pretrained("natural-grey"), 0.01)
    forecasts = {float: [], np.longdouble: []}
    code = predictor.FixedLevel.code
    for dtype, seen in forecasts.items():

        def in_type(level, x, parents, coder, dtype=dtype, seen=seen):
            def noting(detail, forecast):
                seen.extend(forecast)
                return coder(detail, forecast)

            return code(level, x.astype(dtype), parents.astype(dtype), noting)

        monkeypatch.setattr(predictor.FixedLevel, "code", in_type)
        compress(image), compress(image, prior=wild)
    np.testing.assert_array_equal(*(np.concatenate(seen) for seen in forecasts.values()))
    assert (symbols.Coder()._tables.sum(1) == symbols._TOTAL).all()
    steps = np.arange(fixed.LEAST_LOG, 4 * fixed.NAT) / fixed.NAT
    np.testing.assert_allclose(fixed.exponentials(22), 2**22 * np.exp(steps), atol=1)


def test_streams_outlive_retraining(monkeypatch, tmp_path):
    stream = compress(GREY)
    shutil.copytree(priors.FOLDER, tmp_path, dirs_exist_ok=True)
    retrained = hj.pretrained("natural-grey")
    hj.save(
        tmp_path / "natural-grey.10.npz",
        dataclasses.replace(retrained, offset=retrained.offset + 1),
    )
    monkeypatch.setattr(priors, "FOLDER", tmp_path)
    assert compress(GREY) != stream
    np.testing.assert_array_equal(decompress(stream), GREY)


def test_damage_is_always_noticed():
    stream = compress(GREY[:20, :20])
    for length in range(len(stream)):
        flipped = bytearray(stream)
        flipped[length] ^= 1 << length % 8
        for damaged in (stream[:length], flipped, stream + bytes(length + 1)):
            with pytest.raises(ValueError, match="stream"):
                decompress(damaged)


@pytest.mark.slow
def test_forgeries_give_an_error_or_the_same_image():
    rng, refused = np.random.default_rng(0), 0
    for image in (GREY[:17, :18], COLOUR[:12, :12], GREY // 64 * 64, GRAIN[:9, :9]):
        stream = compress(image)
        for trial in range(50):
            body = bytearray(stream[:-4])
            body[rng.integers(53 if trial % 3 else len(body))] = rng.integers(256)
            try:
                decoded = decompress(sealed(body))
            except ValueError:
                refused += 1
            else:
                np.testing.assert_array_equal(decoded.astype(image.dtype), image)
    assert refused > 150


@pytest.mark.parametrize(("side", "cause"), [(2**31, "limit"), (9000, "too few"), (600, "damaged")])
def test_a_lying_size(side, cause):
    body = bytearray(compress(GREY)[:-4])
    body[7:15] = struct.pack("<II", side, side)
    with pytest.raises(ValueError, match=cause):
        decompress(sealed(body))


def test_mistakes():
    with pytest.raises(TypeError, match="expected integers"):
        compress(GREY / 255)
    with pytest.raises(ValueError, match="16 bits"):
        compress(np.array([[0, 2**20]]))
    with pytest.raises(ValueError, match="max_error"):
        compress(GREY, max_error=-1)
    with pytest.raises(ValueError, match="3 channels"):
        compress(GREY, prior=hj.pretrained("natural-colour"))
    with pytest.raises(ValueError, match="NaN"):
        compress(GREY, prior=jax.tree.map(lambda x: x * np.nan, hj.pretrained("natural-grey")))
    with pytest.raises(ValueError, match="format version 2"):
        decompress(b"HIPZ\x02" + bytes(parts.LAYOUT.size))
