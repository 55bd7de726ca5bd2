import itertools
import os
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hipjax._core import threads


@pytest.fixture(autouse=True)
def _two_cores(monkeypatch):
    monkeypatch.setattr(os, "process_cpu_count", lambda: 2)


@pytest.mark.parametrize("count", [0, 1, 2, 50])
def test_results_keep_their_order(count):
    assert list(threads.each(lambda n: n * n, range(count))) == [n * n for n in range(count)]


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="An accelerator needs no threads.")
def test_calls_run_side_by_side():
    meeting = threading.Barrier(2, timeout=60)
    assert sorted(threads.each(lambda n: meeting.wait() if n else -1, range(3))) == [-1, 0, 1]


def test_only_a_few_items_are_read_ahead():
    source = itertools.count()
    assert list(itertools.islice(threads.each(int, source), 10)) == list(range(10))
    assert next(source) <= 16


def test_an_error_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        list(threads.each(lambda n: 1 / (n - 5), range(10)))


def test_the_callers_settings_hold_for_every_item():
    with jax.enable_x64():
        assert {x.dtype for x in threads.each(jnp.asarray, np.ones((6, 1)))} == {np.dtype(float)}


def test_it_can_be_traced():
    assert jax.jit(lambda x: sum(threads.each(lambda n: x * n, range(5))))(2) == 20
