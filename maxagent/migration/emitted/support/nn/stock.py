"""Telling this library's own classes and functions from the project's."""

import sys
from typing import Any

_LIBRARY = __name__.rpartition(".")[0] or __name__


def _is_library_module(name: str) -> bool:
    return name == _LIBRARY or name.startswith(f"{_LIBRARY}.")


def _library_global(name: str) -> Any:
    """What any module of this library calls `name`, or None."""
    modules = [module for module_name, module in list(sys.modules.items()) if _is_library_module(module_name)]
    return next((vars(module)[name] for module in modules if name in vars(module)), None)
