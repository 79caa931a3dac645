"""A wait never ends with a state of its run from before the wait began."""

import asyncio
from types import SimpleNamespace

from rolemesh.client.watcher import RunWatcher
from rolemesh_protocol.runs.records import RunStatus


def test_a_wait_after_a_resume_does_not_get_the_failure_from_an_earlier_read(monkeypatch):
    async def run():
        reads = asyncio.Queue()

        async def read_runs(_store, _run_ids):
            reads.put_nowait(answer := asyncio.get_running_loop().create_future())
            return [SimpleNamespace(status=await answer)]

        monkeypatch.setattr("rolemesh.client.watcher.read_runs", read_runs)
        watcher = RunWatcher(SimpleNamespace(listen_for_endings=lambda _: None))
        before = asyncio.create_task(watcher.wait("run"))
        slow_read = await reads.get()
        after = asyncio.create_task(watcher.wait("run"))
        await asyncio.sleep(0)
        slow_read.set_result(RunStatus.FAILED)
        (await reads.get()).set_result(RunStatus.SUCCEEDED)
        return (await before).status, (await after).status

    assert asyncio.run(run()) == (RunStatus.FAILED, RunStatus.SUCCEEDED)
