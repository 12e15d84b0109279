import itertools
import threading

import pytest

from nemotron_h_vl.cli.threads import map_unordered, read_ahead


@pytest.mark.parametrize(("most_size", "most_items"), [(30, 100), (1000, 3)])
def test_reading_runs_ahead_up_to_either_bound_and_stops_when_closed(most_size, most_items):
    made = []
    is_ahead = threading.Event()

    def endless():
        for number in itertools.count():
            made.append(number)
            if number == 4:
                is_ahead.set()
            yield number

    items = read_ahead(endless(), lambda _: 10, most_size, most_items)
    assert [next(items), next(items)] == [0, 1]
    assert is_ahead.wait(30)
    items.close()
    assert made == [0, 1, 2, 3, 4]


def test_an_error_in_reading_comes_after_the_items_before_it():
    items = read_ahead((1 / number for number in (1, 0)), lambda _: 1, 10, 10)
    assert next(items) == 1
    with pytest.raises(ZeroDivisionError):
        next(items)


def test_work_that_has_started_is_not_lost_to_an_error():
    has_failed = threading.Event()

    def work(number):
        if number == 0:
            has_failed.set()
            raise OSError("down")
        has_failed.wait(30)
        return number

    results = map_unordered(work, [1, 0], threads=2)
    assert next(results) == 1
    with pytest.raises(OSError, match="down"):
        next(results)
