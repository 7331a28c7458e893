"""Logical axes, and the sizes of a mesh."""

import re
from collections.abc import Mapping

from maxagent.errors import InputError

AxisNames = tuple[str | None, ...]  # One for each axis of a parameter. None is an axis without a name.
ParameterAxes = dict[str, AxisNames]  # By the parameter's path.
AxesTable = dict[str, ParameterAxes]  # By class, as the support library's `LOGICAL_AXES`.
MeshSizes = dict[str, int]  # The arguments of the support library's `make_mesh`.

MESH_AXIS_NAMES = ("data", "fsdp", "tensor", "expert")


def parse_mesh(mesh: str | Mapping[str, int]) -> MeshSizes:
    """Read sizes such as "fsdp=2,tensor=4", or check a mapping of them."""
    text = mesh if isinstance(mesh, str) else ",".join(f"{name}={size}" for name, size in mesh.items())
    sizes: MeshSizes = {}
    for part in text.split(","):
        found = re.fullmatch(r"\s*(\w+)\s*=\s*([1-9][0-9]{0,5})\s*", part)
        if not found or found[1] not in MESH_AXIS_NAMES or found[1] in sizes:
            raise InputError(
                f"Cannot read the mesh {text!r}. Give each of {', '.join(MESH_AXIS_NAMES)} at most once, with a "
                "positive size, as in --mesh fsdp=2,tensor=4."
            )
        sizes[found[1]] = int(found[2])
    return sizes


def mesh_text(sizes: Mapping[str, int]) -> str:
    """The sizes as `--mesh` takes them."""
    return ",".join(f"{name}={size}" for name, size in sizes.items() if size > 1) or "fsdp=1"
