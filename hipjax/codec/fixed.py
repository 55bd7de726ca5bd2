"""Arithmetic that gives the same bits on every machine.

Numbers are integers, or integers times one power of two, held in float64 so that BLAS multiplies
the matrices. All sums and products stay below 2**53, so none is rounded in whatever order it is
added up. The floor of a quotient or of a square root of such numbers is exact too.
"""

import decimal
import functools

import numpy as np

NAT = 64
"""Logarithms count in steps of one over this many nats."""

LEAST_LOG = -16 * NAT
_MOST_LOG = 4 * NAT


def significant(values: np.ndarray, bits: int) -> np.ndarray:
    """Cut to a grid of one power of two, on which the largest value takes `bits` bits."""
    values = np.asarray(values, np.float64)
    exponent = max(int(np.frexp(abs(values).max(initial=0))[1]), -32) - bits
    return np.ldexp(np.rint(np.ldexp(values, -exponent)), exponent)


def clamp(values: np.ndarray, low: float, high: float) -> np.ndarray:
    """In place, and without the overhead of `np.clip`."""
    return values.clip(low, high, out=values)


@functools.cache
def exponentials(bits: int) -> np.ndarray:
    """The floor of `2**bits * exp(n / NAT)`, for `n` from `LEAST_LOG` to four nats."""
    with decimal.localcontext(decimal.Context(prec=40)):
        ratio, value = (decimal.Decimal(n) / NAT for n in (1, LEAST_LOG))
        ratio, value, table = ratio.exp(), value.exp() * 2**bits, []
        for _ in range(LEAST_LOG, _MOST_LOG):
            table.append(int(value))
            value *= ratio
    return np.array(table, np.float64)


@functools.cache
def decays(bits: int) -> np.ndarray:
    """About `2**bits * exp(-n / NAT)`, for `n` from 0."""
    return exponentials(bits)[-LEAST_LOG::-1].copy()


def look_up(table: np.ndarray, places: np.ndarray) -> np.ndarray:
    """The entries at the whole parts of `places`; beyond an end of the table, that end."""
    return table.take(places.astype(np.intp), mode="clip")


def logarithm(values: np.ndarray, bits: int) -> np.ndarray:
    """About `NAT * log(values / 2**bits) - LEAST_LOG`: the inverse of `exponentials`."""
    return exponentials(bits).searchsorted(values)
