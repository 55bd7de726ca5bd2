"""From a forecast to bits, with tables that learn how this image's errors are really spread.

An error is folded to a natural number: 0, +1, -1, +2, and so on. Its low bits, where the std is
wide, are written as they are, and the rest names a token. Std, tail weight and the fraction of
the mean choose a row of token counts.
"""

import functools

import numpy as np

from hipjax._core.extras import needs
from hipjax.codec import fixed
from hipjax.codec.fixed import LEAST_LOG, NAT

with needs("codec"):
    from constriction import stream

FRACTIONS = 8
"""Means count in steps of one over this."""

LEAST_BITS = 0.01
"""No value costs less, so the length of a stream bounds the work of decoding it."""

# Token `t` stands for the `2 ** _EXTRA[t]` numbers from `_STARTS[t]`.
_EXTRA = np.array([0] * 16 + [1] * 4 + [2] * 2 + [3] * 4 + list(range(6, 21)))
_STARTS = np.cumsum(2**_EXTRA) - 2**_EXTRA
_LARGEST_ERROR = 2**19
_STD_STEP, _NARROWEST, _STDS = 10, -2 * NAT, 84
_VARIETY = np.repeat([0, 1, 2], [4, 6, 1])
_TAIL_POWERS = (8, 5, 3)
_ROWS = np.arange(_STDS).repeat(_STD_STEP) * len(_TAIL_POWERS)
# Errors count as positive towards the mean. How far off it lies matters at narrow stds only.
_SIGNS = np.where(np.arange(FRACTIONS) < FRACTIONS // 2, -1, 1)
_LEANS = 4 * np.arange(_STDS * len(_TAIL_POWERS))[:, None].repeat(FRACTIONS, 1)
_LEANS[: 18 * len(_TAIL_POWERS)] += abs(2 * np.arange(FRACTIONS) + 1 - FRACTIONS) // 2
_PRIOR_COUNT, _COUNT, _REFRESH = 512, 2**12, 2048
# constriction scales a table to this total and adds one to each entry. Given it, nothing rounds.
_TOTAL = 2**24 - len(_EXTRA)


class Coder:
    """Writes integers, or with `words` reads them. Both sides must make the same calls."""

    def __init__(self, words: np.ndarray | None = None):
        self._encoder = stream.queue.RangeEncoder()
        self._decoder = None if words is None else stream.queue.RangeDecoder(words)
        self._bits_left = np.inf if words is None else 32 * len(words) + 128
        self._tokens = stream.model.Categorical(perfect=False)
        self._raw = stream.model.Uniform()
        self._counts, self._shifts = (x.copy() for x in _start())
        self._tables = _normalised(self._counts)
        self._seen: list[np.ndarray] = []
        self._waiting = 0

    def code(
        self, values: np.ndarray, mean: np.ndarray, log_std: np.ndarray, variety: np.ndarray
    ) -> np.ndarray:
        """The values, as given or as read.

        `mean` counts in steps of `1 / FRACTIONS`, and the other two in steps of `1 / NAT`.
        """
        whole, fraction = np.divmod(mean.astype(np.intp) + FRACTIONS // 2, FRACTIONS)
        sign = _SIGNS[fraction]
        row = fixed.look_up(_ROWS, log_std - _NARROWEST) + fixed.look_up(_VARIETY, variety)
        row = _LEANS[row, fraction]
        tables, shift = self._tables[row], self._shifts[row]
        if self._decoder is None:
            error = (values - whole) * sign
            number = 2 * abs(error) - (error > 0)
            tokens = _STARTS.searchsorted(number >> shift, "right") - 1
            self._encoder.encode(tokens.astype(np.int32), self._tokens, tables)
        else:
            tokens = self._decoder.decode(self._tokens, tables)
        first, bits = _STARTS[tokens] << shift, _EXTRA[tokens] + shift
        if (some := bits.nonzero()[0]).size:
            sizes = (1 << np.minimum(bits[some], 22)).astype(np.int32)
            if self._decoder is None:
                self._encoder.encode((number - first)[some].astype(np.int32), self._raw, sizes)
            else:
                first[some] += self._decoder.decode(self._raw, sizes)
        self._learn(row * len(_EXTRA) + tokens)
        if self._decoder is None:
            return values
        size = np.minimum((first + 1) >> 1, 2 * _LARGEST_ERROR)
        return whole + size * sign * ((first & 1) * 2 - 1)

    def words(self) -> np.ndarray:
        return self._encoder.get_compressed()

    def _learn(self, entries: np.ndarray) -> None:
        self._seen.append(entries)
        self._waiting += len(entries)
        if self._waiting < _REFRESH:
            return
        entries, self._seen, self._waiting = np.concatenate(self._seen), [], 0
        # This sum only tells when to give up, so it may round.
        self._bits_left += np.log2((self._tables.take(entries) + 1) / 2**24).sum()
        if self._bits_left < 0:
            raise ValueError("it holds too few bits for its stated size")
        np.add.at(self._counts.reshape(-1), entries, _COUNT)
        rows = np.flatnonzero(np.bincount(entries // len(_EXTRA)))
        counts = self._counts[rows]
        # Forgetting follows a change of level or region, and keeps the products below exact.
        self._counts[rows] = counts >> (counts.sum(1, keepdims=True) > 2**12 * _COUNT)
        self._tables[rows] = _normalised(counts)


def _normalised(counts: np.ndarray) -> np.ndarray:
    """Rows that add up to `_TOTAL`, in which no token costs less than `LEAST_BITS`."""
    tables = counts * (_TOTAL - _TOTAL // 128) // counts.sum(1, keepdims=True)
    # The rest goes to the first token, or to the second where the first is the likeliest.
    spare = (tables.argmax(1) == 0).astype(np.intp)
    tables[np.arange(len(tables)), spare] += _TOTAL - tables.sum(1)
    return tables.astype(np.float64)


@functools.cache
def _start() -> tuple[np.ndarray, np.ndarray]:
    """Each row's first counts, from a Student's t law, and how many low bits it leaves raw."""
    step, tail, lean = np.indices((_STDS, len(_TAIL_POWERS), 4)).reshape(3, -1, 1)
    logs = step * _STD_STEP + _STD_STEP // 2 + _NARROWEST
    # The table ends at four nats, so ten are taken off and put back as a factor of 22026.
    std = fixed.exponentials(30)[logs - 10 * NAT - LEAST_LOG].astype(np.int64) * 22026 >> 22
    shifts = (3 * 256 << np.arange(20)).searchsorted(std, "right")
    number = (_STARTS << shifts) + ((1 << (_EXTRA + shifts)) - 1) // 2
    error = ((number + 1) >> 1) * np.where(number & 1, 256, -256)
    z = np.minimum(abs(error - (2 * lean + 1) * 128 // FRACTIONS) * 256 // std, 2**19)
    power = np.array(_TAIL_POWERS)[tail]
    width, density = (2 * power - 2) * 256**2, np.full(z.shape, 2**40)
    for taken in range(max(_TAIL_POWERS)):
        density = np.where(taken < power, density * width // (width + z * z), density)
    mass = density << _EXTRA >> 12
    return mass * (_PRIOR_COUNT * _COUNT) // mass.sum(1, keepdims=True) + 8, shifts[:, 0]
