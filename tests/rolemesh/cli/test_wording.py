"""What the commands print where a reader could otherwise draw the wrong conclusion."""

import time

import pytest
import structlog

from rolemesh.testing import Harness
from tests.support.cluster import write_project
from tests.support.live_mesh import questions
from tests.support.processes import until

MESH = """
    name: wording
    tools:
      pay: {handler: "payments:pay", timeout: 0.1s}
    roles:
      clerk: {handler: "payments:clerk", tools: [pay]}
    workflows:
      settle: {role: clerk}
      nightly:
        triggers: [{cron: "0 3 1 1 *", timezone: Asia/Tokyo}]
        steps: {note: {value: 1}}
"""
PAYMENTS = """
    import asyncio
    from rolemesh import Context

    async def pay() -> str:
        await asyncio.Event().wait()

    async def clerk(claim, ctx: Context):
        return await ctx.tool("pay")
"""


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    mesh_file = write_project(tmp_path_factory.mktemp("wording"), MESH, payments=PAYMENTS)
    with structlog.testing.capture_logs(), Harness(mesh_file) as harness, pytest.MonkeyPatch.context() as patch:
        patch.setenv("ROLEMESH_REDIS_URL", harness.redis_url)
        patch.setenv("ROLEMESH_MESH_FILE", str(mesh_file))
        until(harness.client.schedules)
        yield harness.client


def test_a_write_that_was_cut_off_does_not_read_like_its_first_approval(cli, client):
    run = client.submit("settle", {})
    (first,) = questions(client, run)
    assert "cut off" not in cli("approvals", "list").err + cli("runs", "show", run.id).out

    client.approve(first.id)
    until(lambda: [each.kind for each in client.approvals()] == ["outcome_unknown"])
    assert "Approving it calls the tool again" in cli("approvals", "list").err
    assert "on tool pay, whose call was cut off and may have acted" in cli("runs", "show", run.id).out


def test_the_next_firing_names_the_time_zone_that_it_is_shown_in(cli, client):
    (schedule,) = client.schedules()
    local = time.localtime(schedule.next_at.timestamp())
    assert time.strftime("%Y-%m-%d %H:%M:%S %Z", local) in cli("schedules", "list").out


def test_scopes_may_have_commas_between_them(cli, client):
    assert cli("keys", "create", "app", "--scope", "submit,read", "--scope", "signal").status == 0
    assert [key.scopes for key in client.api_keys()] == [("submit", "read", "signal")]
