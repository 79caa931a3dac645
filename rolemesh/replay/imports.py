"""Forget a project's modules after use, since the next mesh in this process may have others of the same names."""

import sys
from pathlib import Path


class ProjectImports:
    def __init__(self, mesh_file: Path) -> None:
        self._folder = mesh_file.parent.resolve()
        self._modules, self._path = set(sys.modules), list(sys.path)

    def forget(self) -> None:
        """Those from beside the mesh file that were imported since this was made."""
        sys.path[:] = self._path
        for name in sys.modules.keys() - self._modules:
            file = Path(vars(sys.modules[name]).get("__file__") or "/")
            if file.is_relative_to(self._folder / name.partition(".")[0]) or file == self._folder / f"{name}.py":
                del sys.modules[name]
