"""status --watch: redrawn in place on a terminal, and elsewhere printed again whenever it changes."""

import asyncio
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress

from rich.live import Live
from rich.text import Text

from rolemesh.cli.connection import MeshConnection
from rolemesh.cli.output import escape_controls, print_data, print_note
from rolemesh.client.views import MeshStatus
from rolemesh_protocol.errors import Unavailable

_EVERY = 1.0


def keep_showing(session: MeshConnection, render: Callable[[MeshStatus], str], *, redraw: bool) -> None:
    """Until Ctrl-C. A store that is away at the start is an error; later it is waited for."""

    async def follow(session: MeshConnection) -> None:
        shown = None
        while True:
            if session.stack:
                session.stack.check()
            try:
                text, write = render(await session.client.status(list(session.mesh.roles))), print_data
            except Unavailable as error:
                if shown is None:
                    raise
                text, write = f"waiting: {error}", print_note
            if live:
                live.update(Text(escape_controls(text), no_wrap=True, overflow="ellipsis"), refresh=True)
            elif text != shown:
                write(f"\n{text}" if redraw and shown else text)
            shown = text
            await asyncio.sleep(_EVERY)

    with suppress(KeyboardInterrupt), ExitStack() as screen:
        live = screen.enter_context(Live(auto_refresh=False)) if redraw and sys.stdout.isatty() else None
        session.do(follow)
