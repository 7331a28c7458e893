"""A PyTorch module as a JAX workload. Rules migrate it and it is verified, so no model writes the check."""

import ast
import re
import textwrap
from pathlib import Path

from maxagent.agents.prompting import HIDDEN_END, HIDDEN_START
from maxagent.errors import InputError
from maxagent.migration import SUPPORT_MODULE, migrate_in_memory, support_alias
from maxagent.progress import Listener
from maxagent.source_files import parse_source

_KERNELBENCH_NAMES = ("Model", "get_init_inputs", "get_inputs")
# It defines `create_inputs` and `workload` in terms of those names, and ends the workload's file.
_INTERFACE = Path(__file__).with_name("module_workload.py.txt")


def is_torch_module(source: str) -> bool:
    """Whether a file is PyTorch code, and not a workload that happens to import torch."""
    imports_torch = re.search(r"(?m)^(import|from) torch\b", source)
    is_workload = re.search(r"(?m)^def create_inputs", source)
    return bool(imports_torch) and not is_workload


def workload_source(path: Path, source: str, on_progress: Listener) -> str:
    """Turn a file in KernelBench's convention into one standalone workload file."""
    defined = {node.name for node in parse_source(source).body if isinstance(node, ast.ClassDef | ast.FunctionDef)}
    if lacking := [name for name in _KERNELBENCH_NAMES if name not in defined]:
        raise InputError(
            f"{path} does not define {lacking[0]}. Follow KernelBench's convention: a class Model, get_init_inputs() "
            "for its constructor's arguments, and get_inputs() for those of forward."
        )
    migrated = migrate_in_memory(path, "Model", on_progress)
    status = migrated.status
    if not status or status.error is None or not status.jittable:
        raise InputError(
            f"Model in {path} cannot serve as a reference: {status.reason if status else 'it is no nn.Module'}. "
            "Write it as a JAX workload; `maxagent migrate` gives a start."
        )
    standalone = _with_support_inlined(migrated.source, migrated.support_source)
    return f"{standalone}\n\nWEIGHTS = {migrated.float_weights!r}\n{_INTERFACE.read_text(encoding='utf-8')}"


def _with_support_inlined(source: str, support: str) -> str:
    """Put the support library in place of its import. Inside a function, its names cannot clash with the user's."""
    body = textwrap.indent(f"{support}\nreturn __import__('types').SimpleNamespace(**locals())\n", "    ")
    layers = (
        "# Its layers compute what PyTorch's of the same names do.\n"
        f"{HIDDEN_START}def _layers():\n{body}\n\n{support_alias(source)} = _layers()\n{HIDDEN_END}"
    )
    return re.sub(rf"(?m)^import {SUPPORT_MODULE}\b.*\n", lambda _: layers, source, count=1)
