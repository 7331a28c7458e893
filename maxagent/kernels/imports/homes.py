"""Where a user's file lies: its package, its repository, and the folders in which its imports are looked for."""

import re
import sys
from dataclasses import dataclass
from pathlib import Path

# Every verdict is recorded with the versions of those that matter, and a child has imported most of them already.
NEVER_COPIED = {"maxagent", "jax", "jaxlib", "numpy", "ml_dtypes", "flax", "flydsl", "torch", *sys.stdlib_module_names}

_PROJECT_MARKERS = ".git", "pyproject.toml", "setup.py"


def project_of(path: Path) -> Path | None:
    """The root of the repository that a file lies in."""
    return next((folder for folder in path.parents if any((folder / name).exists() for name in _PROJECT_MARKERS)), None)


@dataclass(frozen=True)
class Home:
    """The surroundings of the file at `path`, whose relative imports climb `levels` folders. It need not exist."""

    path: Path
    levels: int = 0

    @property
    def top(self) -> Path:
        """The folder of the outermost package around the file, or else the file without its suffix."""
        depth = max(self._depth_of_packages(), min(self.levels, len(self.path.parents) - 1))
        return self.path.parents[depth - 1] if depth else self.path.with_suffix("")

    @property
    def top_name(self) -> str:
        """The name under which `top` is imported: its own, unless that is taken or is no identifier."""
        name = re.sub(r"\W|^(?=\d)", "_", self.top.name)
        return f"{name}_" if name in NEVER_COPIED else name

    @property
    def package(self) -> str:
        return ".".join([self.top_name, *self.path.parent.relative_to(self.top).parts]) if self.is_in_package else ""

    @property
    def module(self) -> str:
        if not self.is_in_package:
            return self.top_name
        return self.package if self.path.stem == "__init__" else f"{self.package}.{self.path.stem}"

    @property
    def is_in_package(self) -> bool:
        return self.top in self.path.parents

    def first_roots(self) -> list[Path]:
        """The folders whose modules hide installed ones. A package's own modules hide none."""
        projects = filter(None, (project_of(self.path), Path.cwd()))
        return [self.top.parent, *(root for project in projects for root in (project, project / "src"))]

    def last_roots(self, name: str) -> list[Path]:
        """The folders that a script may have put on `sys.path`, or that hold a package without an `__init__.py`."""
        named = [folder.parent for folder in self.path.parents if folder.name == name]
        return [self.path.parent, *(self._folders() if project_of(self.path) else ()), *named]

    def _folders(self) -> list[Path]:
        """The folders around the file, innermost first, as far as its repository goes."""
        project = project_of(self.path)
        return [folder for folder in self.path.parents if folder.name and folder.is_relative_to(project or folder)]

    def _depth_of_packages(self) -> int:
        depth = 0
        for number, folder in enumerate(self._folders(), 1):
            if (folder / "__init__.py").is_file():
                depth = number
            elif number > depth + 2:  # Some packages leave the file out of an inner folder or two.
                break
            if not folder.name.isidentifier():
                break
        return depth
