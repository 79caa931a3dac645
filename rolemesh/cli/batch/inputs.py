"""What `run` and `submit` were asked to submit. It is all checked before anything is started."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from rolemesh.cli.connection import MeshConnection, require
from rolemesh.client.asynchronous import AsyncRun
from rolemesh.client.submission import check_thread, encode_metadata, encode_pinned
from rolemesh.rows import Row, read_rows
from rolemesh_protocol import jsonvalue
from rolemesh_protocol.errors import Conflict, InvalidInput, RolemeshError
from rolemesh_protocol.ids import check_run_id, new_id


def json_option(option: str, text: str) -> Any:
    try:
        value = jsonvalue.loads(text)
        jsonvalue.encode_payload(value)
    except InvalidInput as error:
        example = """'{"text": "hello"}'"""
        raise InvalidInput(f"{option}: {error}. It takes JSON in single quotes, such as {example}") from None
    return value


@dataclass(frozen=True)
class InputBatch:
    session: MeshConnection
    workflow: str
    rows: list[Row]
    from_file: bool
    id: str | None
    priority: int
    thread: str | None
    pinned: list[str]
    metadata: dict[str, Any] | None
    _made_ids: dict[int, str] = field(default_factory=dict)

    @classmethod
    def read(
        cls,
        mesh_file: Path,
        workflow: str,
        text: str | None,
        file: Path | None,
        id: str | None,
        priority: int,
        thread: str | None,
        pinned: list[str],
        metadata: str | None,
        encoding: str,
        sheet: str | None,
    ) -> Self:
        session = MeshConnection(mesh_file)
        require("workflow", workflow, session.mesh.workflows)
        schema = session.mesh.workflows[workflow].input
        if text is not None and file is not None:
            raise InvalidInput("give either --input or --inputs, not both")
        if file is not None:
            rows = read_rows(file, schema, encoding=encoding, sheet=sheet)
        else:
            rows = [Row(1, None, json_option("--input", "{}" if text is None else text), None)]
            if schema:
                from rolemesh_protocol.validation.checker import input_checker

                try:
                    input_checker(schema)(rows[0].value)
                except InvalidInput as error:
                    raise InvalidInput(f"--input: {error} ({error.code})") from None
        attached = None if metadata is None else json_option("--metadata", metadata)
        encode_metadata(attached)
        encode_pinned(pinned)
        job = cls(
            session,
            workflow,
            rows,
            file is not None,
            id,
            priority,
            None if thread is None else check_thread(thread),
            pinned,
            attached,
        )
        if id is not None:
            check_run_id(id)
            check_run_id(job.id_of(rows[-1]))
        return job

    def id_of(self, row: Row) -> str:
        """The same each time, so that a batch which was partly accepted can be sent again."""
        if self.id is None:
            return self._made_ids.setdefault(row.number, new_id())
        return f"{self.id}-{row.number}" if self.from_file else self.id

    async def submit(self, rows: Sequence[Row]) -> list[AsyncRun | RolemeshError]:
        """For each row, its run or why it has none."""
        good = [row for row in rows if row.error is None]
        try:
            runs = iter(
                await self.session.client.submit_many(
                    self.workflow,
                    [row.value for row in good],
                    ids=[self.id_of(row) for row in good],
                    priority=self.priority,
                    thread=self.thread,
                    pinned=self.pinned,
                    metadata=self.metadata,
                    traceparent=os.environ.get("TRACEPARENT"),
                )
            )
        except Conflict as conflict:
            if not self.from_file:
                raise
            return [conflict] if len(rows) == 1 else [(await self.submit([row]))[0] for row in rows]
        return [row.error or next(runs) for row in rows]
