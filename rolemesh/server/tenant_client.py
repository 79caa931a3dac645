"""This module confines the client to one tenant, for the requests that come with that tenant's key."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, cast

from rolemesh.client.asynchronous import AsyncClient
from rolemesh.server.permissions import not_permitted
from rolemesh_protocol.tenants import resolve_id

MAX_PRIORITY = 5
"""This is the default priority. Tenants take turns only within a priority, so a higher one would pass all others."""

Method = Callable[..., Any]


def check_priority(priority: int) -> int:
    if priority > MAX_PRIORITY:
        raise not_permitted(f"a tenant's key may use a priority of at most {MAX_PRIORITY}")
    return priority


def confine(client: AsyncClient, own: str) -> AsyncClient:
    """Return a stand-in for the client that has only the methods below, so a route cannot call one that is not safe."""

    def with_tenant(method: Method) -> Method:
        def call(*args: Any, tenant: str | None = None, **options: Any) -> Any:
            if tenant not in (None, own):
                raise not_permitted("a tenant's key cannot choose another tenant")
            check_priority(options.get("priority", 0))
            return method(*args, tenant=own, **options)

        return call

    # An id of another tenant becomes one that does not exist, so both get the same answer.
    def with_id(method: Method) -> Method:
        return lambda id, *args, **options: method(resolve_id(own, id), *args, **options)

    def with_ids(method: Method) -> Method:
        return lambda *ids, **options: method(*(resolve_id(own, id) for id in ids), **options)

    files = client.files
    pages = client.pages
    inspector = client.inspector
    confined = SimpleNamespace(
        mesh=client.mesh,
        submit=with_tenant(client.submit),
        submit_many=with_tenant(client.submit_many),
        get=with_tenant(client.get),
        release=with_tenant(client.release),
        approval=with_id(client.approval),
        approve=with_id(client.approve),
        reject=with_id(client.reject),
        answer=with_id(client.answer),
        dead_letter=with_id(client.dead_letter),
        redrive=with_ids(client.redrive),
        preview_redrive=with_ids(client.preview_redrive),
        discard=with_ids(client.discard),
        erase=with_tenant(client.erase),
        usage=with_tenant(client.usage),
        exposed=client.exposed,
        files=SimpleNamespace(put=with_tenant(files.put), info=with_tenant(files.info), open=with_tenant(files.open)),
        pages=SimpleNamespace(
            runs=with_tenant(pages.runs),
            approvals=with_tenant(pages.approvals),
            dead_letters=with_tenant(pages.dead_letters),
        ),
        inspector=SimpleNamespace(
            events=with_id(inspector.events),
            stream=with_id(inspector.stream),
            wait=with_id(inspector.wait),
            tree=with_id(inspector.tree),
            report=with_id(inspector.report),
            submitted=with_id(inspector.submitted),
            writes=with_id(inspector.writes),
            signals=with_id(inspector.signals),
            contract=inspector.contract,
            turns=with_ids(inspector.turns),
            workflow_names=inspector.workflow_names,
        ),
    )
    return cast(AsyncClient, confined)
