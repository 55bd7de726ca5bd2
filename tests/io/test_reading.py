"""Files are written here by other libraries, or byte by byte, and read by hipjax."""

import hashlib
import struct
import tracemalloc
import zlib

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

import hipjax as hj


def noise(rng, shape, dtype):
    if np.dtype(dtype).kind == "f":
        return rng.normal(size=shape).astype(dtype)
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def assert_same(found, expected, missing=None):
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    assert np.ma.is_masked(found) == (missing is not None)
    missing = np.zeros(expected.shape[:2], bool) if missing is None else missing
    assert (np.ma.getmaskarray(found).T == missing.T).all() or not missing.any()
    np.testing.assert_array_equal(np.ma.getdata(found)[~missing], expected[~missing])


def chip(magnitude, checksum=True, **changes):
    data = np.stack([magnitude, -magnitude]).astype(">f4").tobytes()
    fields = {"NumberOfRows": len(magnitude), "NumberOfColumns": magnitude.shape[1]}
    fields |= {"TargetType": "t72_tank", "TargetAz": 10.5, "native_header_length": 0} | changes
    if checksum:
        fields["Chip_MD5_CheckSum"] = hashlib.md5(data).hexdigest()
    text = "\n[PhoenixHeaderVer01.04]\nPhoenixHeaderLength= #####\n"
    text += "".join(f"{k}= {v}\n" for k, v in fields.items()) + "[EndofPhoenixHeader]\n"
    return text.replace("#####", f"{len(text):05}").encode() + data


@pytest.mark.parametrize("shape", [(9, 14), (9, 14, 3)])
def test_every_bit_is_kept(tmp_path, rng, shape):
    path, deep = tmp_path / "image", noise(rng, shape, np.uint16)
    path.write_bytes(imagecodecs.png_encode(deep))
    assert_same(hj.io.read(path), deep)
    header = f"P{5 + (len(shape) == 3)}\n# a camera\n14 9\n4095\n".encode()
    path.write_bytes(header + (deep >> 4).astype(">u2").tobytes())
    assert_same(hj.io.read(path), deep >> 4)
    for dtype in (np.uint8, np.uint16, np.int16, np.float32, np.float64):
        image, kind = noise(rng, shape, dtype), "rgb" if len(shape) == 3 else None
        for layout in ({}, {"byteorder": ">"}, {"compression": "lzw"}, {"tile": (16, 16)}):
            tifffile.imwrite(path, image, photometric=kind, **layout)
            assert_same(hj.io.read(path), image)
        with path.open("wb") as file:
            np.save(file, image)
        assert_same(hj.io.read(path), image)


@pytest.mark.parametrize("suffix", ["png", "tif", "bmp", "gif"])
def test_files_read_as_a_viewer_shows_them(tmp_path, rng, suffix):
    path, colour = tmp_path / f"a.{suffix}", Image.fromarray(noise(rng, (9, 14, 3), np.uint8))
    grey = colour.convert("L")
    cases = [(colour.quantize(7), "RGB"), (grey.convert("P"), "L"), (grey.convert("1"), "L")]
    if suffix != "gif":
        cases += [(grey.convert("RGB"), "L"), (colour.convert("RGBA"), "RGB")]
    if suffix == "tif":
        cases += [(colour.convert("CMYK"), "RGB"), (grey.convert("LA"), "L")]
    for picture, shown in cases:
        picture.save(path)
        assert_same(hj.io.read(path), np.asarray(picture.convert(shown)))


def test_lossy_and_inverted_files(tmp_path, photographs):
    grey = photographs[1]
    colour = np.dstack([grey, grey // 2, 255 - grey])
    Image.fromarray(colour).convert("CMYK").save(tmp_path / "ink.jpg", quality=98)
    Image.fromarray(colour).save(tmp_path / "a.webp", lossless=True)
    tifffile.imwrite(tmp_path / "a.tif", colour, compression="jpeg", compressionargs={"level": 99})
    for name in ("ink.jpg", "a.webp", "a.tif"):
        assert np.abs(hj.io.read(tmp_path / name) - colour.astype(int)).mean() < 8
    tifffile.imwrite(tmp_path / "a.tif", 255 - grey, photometric="miniswhite")
    assert_same(hj.io.read(tmp_path / "a.tif"), grey)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
def test_exif_orientation(tmp_path, rng, suffix):
    path, picture = tmp_path / f"a.{suffix}", Image.fromarray(noise(rng, (9, 14, 3), np.uint8))
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[0x0112] = orientation
        picture.save(path, exif=exif)
        with Image.open(path) as stored:
            shown = np.asarray(ImageOps.exif_transpose(stored))
        assert_same(hj.io.read(path), shown)
        assert_same(hj.io.read(path, window=np.s_[1:4, 2:8]), shown[1:4, 2:8])
        assert hj.io.read_header(path).size == shown.shape[:2]


def test_transparent_and_no_data_pixels_are_missing(tmp_path, rng):
    path, hole = tmp_path / "a", rng.random((9, 14)) < 0.3
    for dtype in (np.uint8, np.uint16):
        image = noise(rng, (9, 14, 3), dtype)
        with_alpha = np.dstack([image, np.where(hole, 0, np.iinfo(dtype).max).astype(dtype)])
        path.write_bytes(imagecodecs.png_encode(with_alpha))
        assert_same(hj.io.read(path), image, hole)
        tifffile.imwrite(path, with_alpha, photometric="rgb", extrasamples=["unassalpha"])
        assert_same(hj.io.read(path), image, hole)
    keyed = np.where(hole, 7, 9).astype(np.uint8)
    Image.fromarray(keyed).save(path, "PNG", transparency=7)
    assert_same(hj.io.read(path), keyed, hole)
    for text in ("-9999", "nan", "-3.4028234663852886e+38"):
        image = np.where(hole, float(text), rng.normal(size=hole.shape)).astype(np.float32)
        tifffile.imwrite(path, image, extratags=[(42113, "s", 0, text)])
        assert_same(hj.io.read(path), image, hole)
        tifffile.imwrite(path, image)
        assert_same(hj.io.read(path, no_data=float(text)), image, hole)


def test_pages_are_what_the_file_declares(tmp_path, rng):
    path, pages = tmp_path / "a.tif", noise(rng, (5, 9, 14), np.uint16)
    for flavour in ({"imagej": True}, {"ome": True}, {"ome": True, "compression": "zlib"}):
        for axes, expected in [("CYX", pages.transpose(1, 2, 0)), ("ZYX", pages), ("TYX", pages)]:
            tifffile.imwrite(path, pages, metadata={"axes": axes}, **flavour)
            assert_same(hj.io.read(path), expected)
    both = noise(rng, (2, 5, 9, 14), np.uint8)
    tifffile.imwrite(path, both, ome=True, metadata={"axes": "CZYX"})
    assert_same(hj.io.read(path), both.transpose(1, 2, 3, 0))

    first, *rest = map(Image.fromarray, pages)
    first.save(path, save_all=True, append_images=rest)
    for page in pages:
        tifffile.imwrite(tmp_path / "appended.tif", page, append=True)
    for silent in (path, tmp_path / "appended.tif"):
        with pytest.raises(ValueError, match="Set pages='bands' or pages='frames'"):
            hj.io.read(silent)
        assert_same(hj.io.read(silent, pages="frames"), pages)
        assert_same(hj.io.read(silent, pages="bands"), pages.transpose(1, 2, 0))
    np.save(tmp_path / "a.npy", pages)
    with pytest.raises(ValueError, match="Set pages="):
        hj.io.read(tmp_path / "a.npy")
    assert hj.io.read_header(tmp_path / "a.npy", pages="frames")[1:3] == (5, (9, 14))
    assert hj.io.read_header(tmp_path / "a.npy", pages="bands")[1:3] == (1, (5, 9))


def test_a_thumbnail_is_not_a_page(tmp_path, rng):
    image = noise(rng, (40, 60), np.uint8)
    with tifffile.TiffWriter(tmp_path / "a.tif") as tiff:
        tiff.write(image, metadata=None)
        tiff.write(image[:7, :11], subfiletype=1, metadata=None)
    assert_same(hj.io.read(tmp_path / "a.tif"), image)


@pytest.mark.parametrize(
    "layout",
    [
        {},
        {"tile": (64, 48), "compression": "zlib"},
        {"rowsperstrip": 7, "compression": "lzw", "planarconfig": "separate"},
    ],
)
def test_windows_read_no_more_than_they_need(tmp_path, rng, layout):
    path, image = tmp_path / "a.tif", noise(rng, (900, 500, 3), np.uint16)
    stored = image.transpose(2, 0, 1) if "planarconfig" in layout else image
    tifffile.imwrite(path, stored, photometric="rgb", **layout)
    with pytest.raises(ValueError, match="limit is 50,000"):
        hj.io.read(path, max_pixels=50_000)
    covered = np.zeros_like(image)
    for _, window, pixels in hj.io.read_windows(path, 211, max_pixels=50_000):
        covered[window] = pixels
    assert_same(covered, image)
    tracemalloc.start()
    assert_same(hj.io.read(path, window=np.s_[-30:, 100:140]), image[-30:, 100:140])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < image.nbytes / 10


def test_lying_headers_are_refused_before_allocating(tmp_path):
    path, small = tmp_path / "lie", np.zeros((4, 4), np.uint8)
    png = imagecodecs.png_encode(small)
    chunk = b"IHDR" + struct.pack(">II", 10**6, 10**6) + png[24:29]
    tifffile.imwrite(path, small, compression="zlib")
    with tifffile.TiffFile(path, mode="r+") as tiff:
        for name in ("ImageWidth", "ImageLength", "RowsPerStrip"):
            tiff.pages.first.tags[name].overwrite(10**6)
    npy = b"{'descr': '|u1', 'fortran_order': False, 'shape': (1000000, 1000000)}\n"
    lies = [
        png[:12] + chunk + struct.pack(">I", zlib.crc32(chunk)) + png[33:],
        path.read_bytes(),
        b"P5 1000000 1000000 255 abc",
        b"\x93NUMPY\x01\x00" + struct.pack("<H", len(npy)) + npy,
        chip(small, NumberOfRows=10**6, NumberOfColumns=10**6),
    ]
    tracemalloc.start()
    for lie in lies:
        path.write_bytes(lie)
        with pytest.raises(ValueError, match=r"cannot read .*lie"):
            hj.io.read(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**25


@pytest.mark.parametrize("suffix", ["png", "jpg", "tif", "bmp", "webp", "pgm"])
def test_a_truncated_file_is_named(tmp_path, rng, suffix):
    path, picture = tmp_path / f"cut.{suffix}", Image.fromarray(noise(rng, (40, 40), np.uint8))
    picture.save(path)
    whole = path.read_bytes()
    for length in range(0, len(whole) - 40, 131):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match=f"cannot read .*cut.{suffix}"):
            hj.io.read(path)


def test_a_stack_that_lost_its_last_pages_is_refused(tmp_path, rng):
    path, picture = tmp_path / "a.tif", Image.fromarray(noise(rng, (40, 40), np.uint8))
    picture.save(path, save_all=True, append_images=[picture] * 3)
    whole = path.read_bytes()
    for length in range(10, len(whole) - 40, 97):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match="cannot read"):
            hj.io.read(path, pages="frames")


def test_phoenix_chip(tmp_path, rng):
    path, magnitude = tmp_path / "HB0001.015", rng.random((6, 5), np.float32)
    path.write_bytes(chip(magnitude))
    assert_same(hj.io.read(path), magnitude)
    header = hj.io.read_header(path)
    assert (header.format, header.size, header.fields["TargetAz"]) == ("Phoenix", (6, 5), "10.5")
    assert hj.io.find(tmp_path) == [path]


def test_fuzzed_phoenix_chips_are_right_or_refused(tmp_path, rng):
    path, magnitude = tmp_path / "a.000", rng.random((6, 5), np.float32)
    whole, refused = chip(magnitude), 0
    for _ in range(1500):
        data, at = bytearray(whole), rng.integers(len(whole))
        filler = bytes(rng.choice(list(b"0123456789-\n =\xff"), rng.integers(4)).tolist())
        data[at : at + rng.choice([0, 1, len(filler), 1000])] = filler
        path.write_bytes(data)
        try:
            found = hj.io.read(path)
        except ValueError as error:
            refused += f"cannot read {path}" in str(error)
        else:
            assert_same(found, magnitude)
    assert refused > 900
