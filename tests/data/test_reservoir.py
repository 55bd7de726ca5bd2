import numpy as np
import pytest

from hipjax.data.reservoir import draw, priorities


def drawn(seed, cuts, capacity):
    parts = np.split(np.arange(40), cuts)
    sample, seen = draw([(priorities(seed, x), (x, -x[:, None])) for x in parts], capacity)
    return [np.asarray(x)[: min(capacity, seen)] for x in sample], seen


@pytest.mark.slow
def test_every_row_is_equally_likely_and_rows_stay_whole():
    counts = np.zeros(40)
    for seed in range(6000):
        (rows, negated), seen = drawn(seed, [3, 25], 10)
        assert (seen, len(set(rows))) == (40, 10)
        assert (negated[:, 0] == -rows).all()
        counts[rows] += 1
    assert np.abs(counts / 6000 - 0.25).max() < 0.025


def test_batching_changes_nothing_and_a_short_stream_is_kept_whole():
    np.testing.assert_array_equal(drawn(1, [], 10)[0][0], drawn(1, [1, 2, 30], 10)[0][0])
    assert sorted(drawn(1, [4], 64)[0][0]) == list(range(40))
