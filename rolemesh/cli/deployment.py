"""deployment: the files for Compose and Kubernetes."""

from rolemesh.cli.options import DEFAULT_MESH, MeshFile
from rolemesh.cli.output import say


def deployment(mesh: MeshFile = DEFAULT_MESH) -> None:
    """Write or refresh the Dockerfile, Compose file and Helm chart."""
    from rolemesh.deploy.project import write_deployment

    outcome = write_deployment(mesh)
    for name in outcome.foreign:
        say(f"note: {name} is not Rolemesh's, so it was left alone. Move it and run `rolemesh deployment`")
    if outcome.written:
        say(f"Wrote {', '.join(sorted(outcome.written))}, for Compose and Kubernetes.")
    elif not outcome.foreign:
        say("The deployment files are up to date.")
