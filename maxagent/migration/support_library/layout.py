"""Where the support library lies in `OUT`: in a package, or in the single file that earlier releases wrote."""

import sys
from pathlib import Path
from types import ModuleType

SUPPORT_MODULE = "nnx_support"
SINGLE_FILE = f"{SUPPORT_MODULE}.py"


def is_support_file(path: str) -> bool:
    """Whether this path, relative to `OUT`, belongs to the support library in either layout."""
    return path == SINGLE_FILE or path.startswith(f"{SUPPORT_MODULE}/")


def is_support_module(name: str) -> bool:
    """Whether this dotted name is that of the support library or of one of its modules."""
    return name.partition(".")[0] == SUPPORT_MODULE


def can_shard(out: Path) -> bool:
    """Whether the support library in `out` has `shard`, which that of earlier releases lacks."""
    return (out / SUPPORT_MODULE / "sharding.py").is_file()


def imported_support_modules() -> list[ModuleType]:
    """The modules of the support library that this process has imported."""
    return [module for name, module in list(sys.modules.items()) if is_support_module(name)]
