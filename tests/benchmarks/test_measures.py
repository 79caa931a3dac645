"""The arithmetic by which benchmarks pass or fail."""

import pytest

from benchmarks.limits import Concurrency, Rate
from benchmarks.report import conclude


def calls_at(*times):
    return [(at, at + 1) for at in times]


def test_a_burst_is_found_however_quiet_the_time_around_it():
    assert Rate(2).worst(calls_at(0, 50, 50, 50, 50, 99)) == 4


def test_a_slight_excess_is_found_in_a_long_window():
    assert Rate(10).worst(calls_at(*(number / 11 for number in range(221)))) == pytest.approx(21)


def test_a_call_that_begins_as_another_ends_does_not_overlap_it():
    assert Concurrency(2).worst(calls_at(0, 0.5, 1)) == 2


def test_use_counts_only_the_measured_period():
    assert Rate(2).use(calls_at(0, 0, 1, 2, 3), 1, 3) == 0.5
    assert Concurrency(2).use(calls_at(0.5, 1, 5), 1, 2) == 0.75


def test_one_missed_target_fails_the_benchmark(capsys):
    assert conclude("Title", [("Header",)], {"quick": True, "small": False}) == 1
    assert "MISSED: small" in capsys.readouterr().out
