"""The `keys` commands make, list and revoke API keys, and `audit` shows who changed what."""

from typing import TYPE_CHECKING, Annotated

import typer

from rolemesh.cli.decorators import connected
from rolemesh.cli.options import Json, RowLimit
from rolemesh.cli.output import as_json, local_time, print_data, print_note, table

if TYPE_CHECKING:
    from rolemesh.cli.connection import MeshConnection

KeyName = Annotated[str, typer.Argument(metavar="NAME", show_default=False)]
Scopes = Annotated[
    list[str], typer.Option("--scope", metavar="NAME", help="submit, read, signal, approve or admin. Repeat for more.")
]


@connected
async def create_key(
    connection: "MeshConnection",
    name: KeyName,
    scopes: Scopes,
    tenant: Annotated[str | None, typer.Option(metavar="NAME", help="Confine the key to this tenant.")] = None,
    expires: Annotated[str | None, typer.Option(metavar="DURATION", help="Such as 90d. Default: never.")] = None,
    json: Json = False,
) -> None:
    """Make an API key and print it. It cannot be shown again."""
    scopes = [scope for text in scopes for scope in text.replace(",", " ").split()]
    secret = await connection.client.create_key(name, scopes, tenant=tenant, expires=expires)
    print_data(as_json({"id": name, "name": name, "key": secret}) if json else secret)


@connected
async def list_keys(connection: "MeshConnection", json: Json = False) -> None:
    """List the API keys, without their secrets."""
    keys = await connection.client.api_keys()
    if json:
        for key in keys:
            print_data(as_json({"id": key.name, **key.model_dump(), "expired": key.expired}))
    elif keys:
        rows = []
        for key in keys:
            expiry = local_time(key.expires_at) if key.expires_at else "never"
            state = "expired" if key.expired else ""
            rows.append((key.name, " ".join(key.scopes), key.tenant, local_time(key.created_at), expiry, state))
        print_data(table(("NAME", "SCOPES", "TENANT", "CREATED", "EXPIRES", ""), rows))
    else:
        print_note("There are no keys. Make one with `rolemesh keys create`.")


@connected
async def revoke_key(connection: "MeshConnection", name: KeyName) -> None:
    """Remove an API key. Every server refuses it at once."""
    await connection.client.revoke_key(name)
    print_note(f"Key {name} is revoked.")


@connected
async def audit(connection: "MeshConnection", most: RowLimit = None, json: Json = False) -> None:
    """Show who approved, cancelled, redrove, erased or changed what, newest first."""
    from rolemesh.cli.connection import newest

    entries = await newest(connection.client.audit_log(), most, as_json=json)
    if json:
        for entry in entries:
            print_data(as_json(entry))
    elif entries:
        rows = ((local_time(x.at), x.by, x.action, x.target, x.outcome, x.details) for x in entries)
        print_data(table(("AT", "BY", "ACTION", "TARGET", "OUTCOME", "DETAILS"), rows))
    else:
        print_note("The audit log is empty.")


SUMMARY = "Make, list and revoke API keys."
COMMANDS = {"create": create_key, "list": list_keys, "revoke": revoke_key}
