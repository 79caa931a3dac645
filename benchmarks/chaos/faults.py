"""The faults. Each takes the fleet and a random generator, and returns whether it found something to hit.

Most pauses outlast the lease, so that the process wakes to find its work given to another.
"""

import time
from itertools import cycle, islice

from benchmarks.chaos.fleet import Fleet


def _to_process(victims, harm, least_leases, most_leases):
    def fault(fleet, random):
        if candidates := victims(fleet):
            harm(fleet, random.choice(candidates), fleet.lease * random.uniform(least_leases, most_leases))
        return bool(candidates)

    return fault


def kill_store(fleet, random):
    fleet.cluster.store.kill()
    time.sleep(fleet.lease * random.choice([0, 0.25, 1.25]))
    fleet.cluster.redis.connection_pool.disconnect()
    fleet.cluster.store.start()
    return True


def drop_connections(fleet, _random):
    return sum(fleet.cluster.redis.client_kill_filter(_type=kind, skipme=True) for kind in ("normal", "pubsub")) > 0


def delete_queue(fleet, random):
    """Workers empty a queue at once, so those of one role are paused until something is in it."""
    role = random.choice(list(fleet.cluster.mesh.roles))
    for process in fleet.workers_of(role):
        fleet.pause(process, fleet.lease / 4)
    return fleet.wait(lambda: fleet.cluster.redis.delete(fleet.cluster.keys.queue + role), fleet.lease / 4)


FAULTS = {
    "kill-worker": _to_process(Fleet.busy_workers, Fleet.kill, 0, 0.5),
    "stop-worker": _to_process(Fleet.busy_workers, Fleet.pause, 0.5, 2.5),
    "kill-leader": _to_process(Fleet.leaders, Fleet.kill, 0, 0.5),
    "stop-leader": _to_process(Fleet.leaders, Fleet.pause, 0.5, 2),
    "kill-standby": _to_process(Fleet.standbys, Fleet.kill, 0, 0.5),
    "stop-standby": _to_process(Fleet.standbys, Fleet.pause, 0.5, 2),
    "kill-store": kill_store,
    "drop-connections": drop_connections,
    "delete-queue": delete_queue,
}


def schedule(random, count, names):
    """Equal numbers of each fault, in a random order."""
    chosen = list(islice(cycle(names), count))
    random.shuffle(chosen)
    return chosen
