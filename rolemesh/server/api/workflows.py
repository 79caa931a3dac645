"""This route describes a workflow to callers that have no mesh.yaml."""

from collections.abc import Callable

from fastapi import Request, Response

from rolemesh.client.views import WorkflowSummary
from rolemesh.server.api.common import Segment, api_router
from rolemesh.server.responses import ExactJSONResponse
from rolemesh_protocol.errors import Code, NotFound
from rolemesh_protocol.mesh.model import Mesh
from rolemesh_protocol.wording import suggest_or_list

router = api_router()


@router.get("/workflows/{name}", response_model=WorkflowSummary)
async def get_workflow(request: Request, name: Segment) -> Response:
    """What a caller needs in order to submit runs of this workflow, according to the server's mesh.yaml."""
    read_mesh: Callable[[], Mesh] | None = request.app.state.read_mesh
    if read_mesh is None:
        return ExactJSONResponse(WorkflowSummary())
    mesh = read_mesh()
    if name not in mesh.workflows:
        advice = suggest_or_list(name, mesh.workflows)
        raise NotFound(f"the mesh has no workflow {name!r:.80}. {advice}", code=Code.UNKNOWN_WORKFLOW)
    return ExactJSONResponse(WorkflowSummary.of(mesh, name))
