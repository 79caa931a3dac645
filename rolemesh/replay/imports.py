"""A project's modules are unloaded after use, because the next mesh in this process may reuse their names."""

import sys
from pathlib import Path


class ProjectImports:
    """Remembers which modules were loaded when it was made, so that `forget` can unload the project's own."""

    def __init__(self, mesh_file: Path) -> None:
        self._folder = mesh_file.parent.resolve()
        self._modules = set(sys.modules)
        self._path = list(sys.path)

    def forget(self) -> None:
        """Unload the modules beside the mesh file that have been imported since, and restore `sys.path`."""
        sys.path[:] = self._path
        for name in sys.modules.keys() - self._modules:
            file = Path(vars(sys.modules[name]).get("__file__") or "/")
            if file.is_relative_to(self._folder / name.partition(".")[0]) or file == self._folder / f"{name}.py":
                del sys.modules[name]
