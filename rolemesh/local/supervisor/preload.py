"""This module does, once in the fork server, the slow work that each of its forks would otherwise repeat."""

from contextlib import suppress
from importlib import import_module
from pathlib import Path

from rolemesh_agents.functions.loading import skip_loaded_modules
from rolemesh_agents.models.providers import import_provider
from rolemesh_broker.process.mesh_file import for_client, read_mesh

_ALWAYS = (
    "rolemesh.cli.app",
    "rolemesh_agents.worker.main",
    "rolemesh_orchestrator.service.main",
    # Celery imports these as a worker starts.
    "billiard.pool",
    "celery.app.amqp",
    "celery.app.control",
    "celery.worker.autoscale",
    "celery.worker.components",
)
_FOR_METRICS = ("rolemesh_agents.worker.metrics", "rolemesh_broker.process.monitoring_server")


def preload(mesh_file: Path, command_lines: list[list[str]]) -> None:
    """Import what these commands need, and parse their mesh file. A fork reports any mistake in it."""
    words = {word for argv in command_lines for word in argv}
    for module in (*_ALWAYS, *(_FOR_METRICS if "--port" in words else ())):
        import_module(module)
    with suppress(Exception):  # An SDK's import may raise anything, and all forks would end with this process.
        mesh = read_mesh(mesh_file, for_client, workflows=False).mesh
        for name, role in mesh.roles.items():
            # A model's name may be a variable of `.env`, which only the forks read.
            if name in words and role.model and role.model in mesh.models:
                import_module("rolemesh_agents.roles.model_role")
                import_provider(mesh.models[role.model])
    skip_loaded_modules()
