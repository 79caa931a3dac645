"""Which runs are redriven at once."""

from rolemesh.client.reruns.redrive import concurrent_groups


def test_no_group_has_two_runs_of_a_thread_and_each_thread_keeps_its_order():
    groups = concurrent_groups(["a1", "a2", "x", "a3", "b1", "y", "b2"], lambda run: run[:-1] or None)
    assert list(groups) == [["a1", "x", "b1", "y"], ["a2", "b2"], ["a3"]]


def test_a_group_leaves_connections_for_other_requests():
    assert [len(group) for group in concurrent_groups(range(20), lambda _: None)] == [8, 8, 4]
