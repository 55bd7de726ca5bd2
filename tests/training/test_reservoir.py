import numpy as np

from hipjax.training.reservoir import draw


def test_every_row_is_equally_likely_and_rows_stay_whole(rng):
    parts = [(rows, -rows[:, None]) for rows in np.split(np.arange(40), [3, 3, 25])]
    counts = np.zeros(40)
    for _ in range(2000):
        (rows, negated), seen = draw(rng, parts, 10)
        assert (seen, len(set(rows))) == (40, 10)
        assert (negated[:, 0] == -rows).all()
        counts[rows] += 1
    assert np.abs(counts / 2000 - 0.25).max() < 0.04


def test_a_short_stream_is_kept_whole(rng):
    assert sorted(draw(rng, [np.arange(4), np.arange(4, 6)], 10)[0]) == list(range(6))
