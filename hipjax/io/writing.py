"""Writing one image file."""

import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import DTypeLike

from hipjax._core.atomic import replacing
from hipjax._core.extras import needs
from hipjax.data.masks import holes
from hipjax.io.formats import Window
from hipjax.io.reading import Location, Options, opened

with needs("io"):
    import imagecodecs
    import netpbmfile
    import tifffile
    from PIL import Image

_EIGHT, _SIXTEEN = ("uint8",), ("uint8", "uint16")
# For each suffix: the types, the bands, and whether it can mark missing pixels. None allows any.
_HOLDS: dict[str, tuple[Any, Any, bool]] = {
    ".png": (_SIXTEEN, (1, 3), True),
    ".tif": (None, None, True),
    ".tiff": (None, None, True),
    ".npy": (None, None, False),
    ".pgm": (_SIXTEEN, (1,), False),
    ".ppm": (_SIXTEEN, (3,), False),
    ".webp": (_EIGHT, (1, 3), True),
    ".bmp": (_EIGHT, (1, 3), False),
    ".jpg": (_EIGHT, (1, 3), False),
    ".jpeg": (_EIGHT, (1, 3), False),
}
_GEO_TAGS = {
    "ModelPixelScaleTag": "d",
    "ModelTiepointTag": "d",
    "ModelTransformationTag": "d",
    "GeoKeyDirectoryTag": "H",
    "GeoDoubleParamsTag": "d",
    "GeoAsciiParamsTag": "s",
    "RPCCoefficientTag": "d",
}
_RASTER_TYPE_KEY, _PIXEL_IS_POINT = 1025, 2


def write(
    path: Location,
    image: Any,
    *,
    like: Location | None = None,
    window: Window | None = None,
    dtype: DTypeLike | None = None,
) -> None:
    """Write `[H, W]` or `[H, W, C]` atomically, in the format that the suffix names.

    A format that would lose bit depth, bands or a masked array's mask is refused. All but JPEG
    are lossless.

    Args:
        path: ends in .png, .tif, .npy, .pgm, .ppm, .webp, .bmp or .jpg.
        image: floats written as integers are rounded and clipped.
        like: the file that the image came from. It sets the bit depth, and from TIFF to TIFF the
            georeferencing, pixel size and no-data value are kept. An image of another size is
            taken to cover the same ground.
        window: the part of `like` that the image covers; by default all of it.
        dtype: what to store; by default the type of `like`, or else the image's own.
    """
    pixels, fields = np.ma.atleast_3d(np.ma.asarray(image)), {}
    if np.ndim(image) not in (2, 3) or not pixels.size:
        raise ValueError(f"image: expected [H, W] or [H, W, C], got shape {np.shape(image)}")
    if like is not None:
        with opened(like, Options(pages="frames")) as source:
            dtype = source.load(0, np.s_[0:1, 0:1]).dtype if dtype is None else dtype
            if source.header.format == "TIFF":
                covered = source.inside(window or np.s_[:, :])
                fields = _moved(source.header.fields, covered, pixels.shape)
    missing = holes(pixels)
    values = _converted(pixels.filled(0), np.dtype(pixels.dtype if dtype is None else dtype))
    suffix = check_suffix(path, values.dtype, values.shape[-1], bool(missing.any()))
    with replacing(path) as file:
        if suffix in (".tif", ".tiff"):
            _write_tiff(file, values, missing, fields)
        else:
            file.write(_encoded(suffix, values, missing))


def check_suffix(path: Location, dtype: np.dtype, bands: int, has_missing: bool = False) -> str:
    """The suffix of `path`, if its format can hold such an image."""
    suffix = Path(path).suffix.lower()
    if suffix not in _HOLDS:
        raise ValueError(f"cannot write {path}: expected a name that ends in {', '.join(_HOLDS)}")
    types, counts, can_mark = _HOLDS[suffix]
    faults = {
        f"{dtype} values": types is not None and dtype.name not in types,
        f"{bands} bands": counts is not None and bands not in counts,
        "missing pixels": has_missing and not can_mark,
    }
    if lost := [what for what, is_lost in faults.items() if is_lost]:
        raise ValueError(f"cannot write {path}: {suffix} cannot hold {lost[0]}. Use .tif.")
    return suffix


def _converted(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if values.dtype == bool:
        return _converted(
            values * np.uint8(255), np.dtype(np.uint8) if dtype.kind == "b" else dtype
        )
    if dtype.kind in "iu" and values.dtype != dtype:
        if not np.isfinite(values).all():
            raise ValueError(f"image: it holds NaN or infinity, which {dtype} cannot")
        limits = np.iinfo(dtype)
        if (
            values.dtype.kind != "f"
            and not limits.min <= values.min() <= values.max() <= limits.max
        ):
            raise ValueError(f"image: integers up to {values.max()} do not all fit in {dtype}")
        values = np.rint(values.astype(float)).clip(limits.min, limits.max)
    return np.ascontiguousarray(values, dtype)


def _encoded(suffix: str, values: np.ndarray, missing: np.ndarray) -> Any:
    if missing.any():
        opacity = np.where(missing, 0, np.iinfo(values.dtype).max).astype(values.dtype)
        values = np.dstack([values, opacity])
    values, buffer = values[..., 0] if values.shape[-1] == 1 else values, io.BytesIO()
    match suffix:
        case ".png":
            return imagecodecs.png_encode(values)
        case ".npy":
            np.save(buffer, values)
        case ".pgm" | ".ppm":
            magic: Any = "P5" if suffix == ".pgm" else "P6"
            netpbmfile.imwrite(buffer, values, magicnumber=magic, maxval=np.iinfo(values.dtype).max)
        case _:
            kind = Image.registered_extensions()[suffix]
            Image.fromarray(values).save(buffer, kind, quality=95, lossless=True)
    return buffer.getvalue()


def _write_tiff(
    file: BinaryIO, values: np.ndarray, missing: np.ndarray, fields: Mapping[str, Any]
) -> None:
    bands = values.shape[-1]
    tags: list[Any] = [
        (name, kind, None if kind == "s" else len(fields[name]), fields[name], True)
        for name, kind in _GEO_TAGS.items()
        if name in fields
    ]
    no_data = fields.get("GDAL_NODATA", np.nan if values.dtype.kind == "f" else None)
    # A no-data value that the type cannot hold, or that a true pixel has, would move the mask.
    with np.errstate(invalid="ignore", over="ignore"):
        stored = None if no_data is None else np.array(no_data).astype(values.dtype)
    usable = stored is not None and (values.dtype.kind == "f" or stored == no_data)
    usable = usable and not (values[~missing] == stored).any()
    if usable and (missing.any() or "GDAL_NODATA" in fields):
        values = np.where(missing[..., None], stored, values)  # type: ignore[arg-type]
        tags.append(("GDAL_NODATA", "s", None, str(stored), True))
    layout: dict[str, Any] = {"compression": "zlib", "metadata": fields.get("OME")}
    if fields.get("ImageJ"):
        units = "".join(f"{name}={unit}\n" for name, unit in fields["ImageJ"].items())
        layout["description"] = f"ImageJ=1.11a\n{units}".encode("ascii", "backslashreplace")
    if "resolution" in fields:
        layout |= {"resolution": fields["resolution"], "resolutionunit": fields["ResolutionUnit"]}
    with tifffile.TiffWriter(file, bigtiff=values.nbytes > 2**31, ome="OME" in fields) as tiff:
        tiff.write(
            values[..., 0] if bands == 1 else values,
            photometric="rgb" if bands == 3 else "minisblack",
            planarconfig=None if bands == 1 else "contig",
            extratags=tags,
            **layout,
        )
        if missing.any() and not usable:
            tiff.write(~missing, photometric="mask", subfiletype=4, metadata=None)


def _moved(fields: Mapping[str, Any], window: Window, shape: tuple[int, ...]) -> dict[str, Any]:
    """A TIFF's fields for an image of `shape` that covers `window` of it. Pairs are (x, y)."""
    moved = {"ResolutionUnit": 2, **fields}
    corner = np.array([part.start for part in window[::-1]], float)
    step = (np.array([part.stop for part in window[::-1]]) - corner) / shape[1::-1]
    keys = np.reshape(fields.get("GeoKeyDirectoryTag", ()), (-1, 4))
    if [_RASTER_TYPE_KEY, 0, 1, _PIXEL_IS_POINT] in keys.tolist():
        corner += (step - 1) / 2  # Raster coordinates are then those of the pixels' centres.
    if "XResolution" in fields and "YResolution" in fields:
        ratios = np.array([fields["XResolution"], fields["YResolution"]], float)
        if ratios.all():
            moved["resolution"] = tuple(ratios[:, 0] / ratios[:, 1] / step)
    if "ModelPixelScaleTag" in fields:
        moved["ModelPixelScaleTag"] = (
            *fields["ModelPixelScaleTag"][:2] * step,
            *fields["ModelPixelScaleTag"][2:],
        )
    if "ModelTiepointTag" in fields:
        points = np.reshape(fields["ModelTiepointTag"], (-1, 6)).astype(float)
        points[:, :2] = (points[:, :2] - corner) / step
        moved["ModelTiepointTag"] = tuple(points.ravel())
    if "ModelTransformationTag" in fields:
        to_source = np.diag([*step, 1, 1])
        to_source[:2, 3] = corner
        matrix = np.reshape(fields["ModelTransformationTag"], (4, 4)) @ to_source
        moved["ModelTransformationTag"] = tuple(matrix.ravel())
    if "RPCCoefficientTag" in fields:
        # Line and sample offsets are at 2 and 3, and their scales at 7 and 8, for pixel centres.
        rpc, origin = np.array(fields["RPCCoefficientTag"]), [part.start for part in window]
        rpc[2:4], rpc[7:9] = (rpc[2:4] + 0.5 - origin) / step[::-1] - 0.5, rpc[7:9] / step[::-1]
        moved["RPCCoefficientTag"] = tuple(rpc)
    if "OME" in fields:
        factors = {"PhysicalSizeX": step[0], "PhysicalSizeY": step[1]}
        moved["OME"] = {k: v * factors[k] if k in factors else v for k, v in fields["OME"].items()}
    return moved
