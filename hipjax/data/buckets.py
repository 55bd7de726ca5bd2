"""The few shapes that the heavy work runs on outside `jit`. Each costs a compilation.

The choice depends on the images' shapes alone, so a call gives the same bits whatever came before.
"""

import collections
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

import jax

from hipjax._core.numerics import ceil_div, power_of_four, power_of_two

type Shape = tuple[int, ...]

SIDE = 512
"""That of the usual tile, for up to four channels."""

VALUES = 2**18
"""Those in a batch on a CPU."""

FEW = 4
"""Up to this many images always get the usual tile, so that one program serves all such calls."""

LARGEST = 2**24
"""The most pixels that are taken at once where they could be cut up."""

WASTE = 2**26
"""Padding of this many pixels costs less than one more compilation."""


class Halo(NamedTuple):
    """A function reads `margin` pixels all round. That and a tile's corner are whole `step`s."""

    margin: int
    step: int = 1


type Reach = Halo | Literal["whole", "fixed"]
"""What a function needs: a margin; the "whole" of an image, padded; or its "fixed" own size."""


class Bucket(NamedTuple):
    """The shape of a batch. In one that is `full`, the images need no padding and no sizes."""

    length: int
    shape: Shape
    full: bool


def choose(
    shapes: Sequence[Shape], counts: Sequence[int], channels: int, reach: Reach, has_sizes: bool
) -> dict[Bucket, list[int]]:
    """The buckets for parts of `counts` images each, and the parts that go in them."""
    images = collections.Counter[Shape]()
    for shape, count in zip(shapes, counts, strict=True):
        images[shape] += count
    is_cpu = jax.default_backend() == "cpu"
    values = VALUES if is_cpu else 16 * VALUES
    usual = SIDE >> (max(channels - 1, 1).bit_length() - 1) // 2

    def bucket(shape: Shape, tiles: int, full: bool) -> Bucket:
        most = max(values // (math.prod(shape) * min(channels, 4 if not full else channels)), 1)
        uncut = most if is_cpu else LARGEST // math.prod(shape)  # A CPU runs several at once.
        if full and tiles == power_of_two(tiles) and tiles <= uncut:
            return Bucket(tiles, shape, full)
        few = min(most, power_of_four(tiles))
        return Bucket(few if full or max(shape) >= usual else most, shape, full)

    groups = collections.defaultdict(list)
    is_round = all(n == power_of_two(n) for n in shapes[0]) and math.prod(shapes[0]) <= LARGEST
    least = usual if images.total() <= FEW else 16
    if reach == "fixed" or (is_round and len(images) == 1 and not has_sizes):
        chosen = {shape: bucket(shape, count, not has_sizes) for shape, count in images.items()}
    elif reach == "whole":
        one = holding(tuple(map(max, zip(*images, strict=True))), least)
        is_cheap = images.total() * math.prod(one) <= WASTE
        own = {shape: one if is_cheap else holding(shape, 64) for shape in images}
        chosen = {shape: bucket(own[shape], images.total(), False) for shape in images}
    else:

        def tiles(side: int) -> int:
            return sum(n * math.prod(_count(x, side, reach) for x in s) for s, n in images.items())

        cuts, longest = power_of_two(4 * reach.margin + reach.step - 1), max(map(max, images))
        sides = (2**n for n in range(max(usual, cuts).bit_length(), 0, -1))
        sides = (n for n in sides if max(least, min(cuts, longest)) <= n <= max(usual, cuts))
        side = min(sides, key=lambda side: side**2 * tiles(side) * (1 if side == usual else 2))
        chosen = dict.fromkeys(images, bucket((side, side), tiles(side), False))
    for number, shape in enumerate(shapes):
        groups[chosen[shape]].append(number)
    return groups


def spans(length: int, side: int, reach: Reach) -> list[tuple[int, int, int]]:
    """Along one axis: each tile's origin, and the start and stop of its core within it."""
    if length <= side or not isinstance(reach, Halo):
        return [(0, 0, length)]
    stride, last = _stride(side, reach), _count(length, side, reach) - 1
    return [
        (
            n * stride,
            reach.margin * (n > 0),
            reach.margin + stride if n < last else length - n * stride,
        )
        for n in range(last + 1)
    ]


def corners(shape: Iterable[int], strides: Sequence[int]) -> Iterator[tuple[int, ...]]:
    """Those of the blocks that cover a shape, in raster order."""
    return itertools.product(*(range(0, n, m) for n, m in zip(shape, strides, strict=True)))


def rounded(length: int) -> int:
    """A length to pad to, for light work on a whole image: at most an eighth more, once large."""
    step = max(power_of_two(length) // 16, min(power_of_two(length), 128), 64)
    return step * ceil_div(length, step)


def holding(shape: Shape, least: int = SIDE) -> Shape:
    """A square, unless the image is a long strip."""

    def rung(length: int) -> int:
        power = power_of_two(length)
        return 3 * power // 4 if power > 1024 and 4 * length <= 3 * power else power

    side = max(rung(max(shape)), least)
    is_strip = side > 2 * SIDE and 4 * min(shape) < side
    return tuple(max(rung(n), 64) for n in shape) if is_strip else (side, side)


def _stride(side: int, halo: Halo) -> int:
    return (side - 2 * halo.margin) // halo.step * halo.step


def _count(length: int, side: int, halo: Halo) -> int:
    return 1 if length <= side else 1 + ceil_div(length - side, _stride(side, halo))
