"""deployment: the files for Compose and Kubernetes."""

from rolemesh.cli.options import DEFAULT_MESH, MeshFile
from rolemesh.cli.output import print_note


def deployment(mesh: MeshFile = DEFAULT_MESH) -> None:
    """Write or refresh the Dockerfile, Compose file and Helm chart."""
    from rolemesh.deploy.project import write_deployment

    outcome = write_deployment(mesh)
    for name in outcome.foreign:
        print_note(f"note: {name} is not Rolemesh's, so it was left alone. Move it and run `rolemesh deployment`")
    if outcome.written:
        print_note(f"Wrote {', '.join(sorted(outcome.written))}, for Compose and Kubernetes.")
    elif not outcome.foreign:
        print_note("The deployment files are up to date.")
