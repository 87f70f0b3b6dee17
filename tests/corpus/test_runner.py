"""The runner of rows in bulk, with futures that the tests finish."""

import itertools
from concurrent.futures import Future

import pytest
from more_itertools import chunked

from gpt2_serve.corpus.runner import run_batches, run_rows
from gpt2_serve.errors import InvalidRequest, Unavailable


def ended(result):
    future = Future()
    (future.set_exception if isinstance(result, Exception) else future.set_result)(result)
    return future


def test_a_slow_batch_holds_up_no_other_and_keeps_its_place():
    slow, done = Future(), []

    def submit(first, batch):
        if first == 18:
            slow.set_result(0)
        return ended(first) if first else slow

    assert list(run_batches(submit, chunked(range(20), 2), 2, done.append)) == list(range(0, 20, 2))
    assert sum(done) == 20


def test_an_error_keeps_the_earlier_results_and_cancels_the_rest():
    futures, inputs = [ended("kept"), ended(Unavailable("Lost.")), Future()], itertools.count()
    results = run_batches(lambda first, _: futures[first], zip(inputs), 3)
    assert next(results) == "kept"
    with pytest.raises(Unavailable):
        next(results)
    assert (futures[2].cancelled(), next(inputs)) == (True, 3)


@pytest.mark.parametrize("at_once", [False, True])
def test_a_refused_row_fails_alone_in_its_own_batch(at_once):
    def submit(rows):
        refusal = InvalidRequest("No.") if {2, 3, 7} & set(rows) else None
        if refusal and at_once:
            raise refusal
        return ended(refusal or [-row for row in rows])

    found = run_rows(submit, chunked(range(9), 5), lambda _, answer: answer, lambda *_: ["no"], lambda: 2)
    assert list(found) == [[0, -1, "no", "no", -4], [-5, -6, "no", -8]]


def test_the_backlog_bounds_what_is_read_behind_a_slow_batch():
    slow, read = Future(), []

    def in_flight():
        if len(read) == 6 and next(looks) == 1:
            slow.set_result([0])
        return 2

    looks = itertools.count()
    batches = (read.append(row) or [row] for row in range(100))
    found = run_rows(
        lambda rows: ended(rows) if rows[0] else slow, batches, lambda _, rows: rows, None, in_flight, 3
    )
    assert (next(found), len(read)) == ([0], 6)
