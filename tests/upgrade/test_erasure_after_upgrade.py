"""Erasure reaches the turns, summaries and memory in the store that the last release wrote."""

from tests.support import cluster, provider
from tests.upgrade.dump import restore
from tests.upgrade.scripted_mesh import STORED, scripted_mesh


def test_deleting_runs_of_the_release_erases_their_turns_summaries_and_memory(tmp_path):
    with scripted_mesh(tmp_path, cluster, provider) as mesh:
        restore(STORED, mesh.redis, tmp_path)
        (tmp_path / "calls.txt").touch()
        mesh.up()

        def remembered():
            keys = [*mesh.redis.keys("*:turns:ada"), *mesh.redis.keys("*:memories:*")]
            return repr([mesh.redis.hgetall(key) for key in keys])

        assert "covers T1" in remembered() and "paper bag" in remembered()
        mesh.client.get("T1").delete()
        assert "T1" not in remembered() and "T2 is done" in remembered()
        for order in ("T2", "T3"):
            mesh.client.get(order).delete()
        assert remembered() == "[]"
