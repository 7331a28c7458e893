"""A PyTorch module as a JAX workload. Rules migrate it and it is verified, so no model writes the check."""

import ast
import re
import textwrap
from pathlib import Path

from maxagent import sandbox
from maxagent.agents import max_code
from maxagent.agents.prompting import HIDDEN_END, HIDDEN_START
from maxagent.errors import InputError
from maxagent.migration.protocol.arrays import load_arrays
from maxagent.migration.repair.splicing import support_alias
from maxagent.migration.support_library import SUPPORT_MODULE, support_source
from maxagent.progress import Listener
from maxagent.source_files import parse_source

_CONVENTION = ("Model", "get_init_inputs", "get_inputs")
_INTERFACE = Path(__file__).with_name("module_workload.py.txt")


def is_torch_module(source: str) -> bool:
    return bool(re.search(r"(?m)^(import|from) torch\b", source)) and not re.search(r"(?m)^def create_inputs", source)


def workload_source(path: Path, source: str, on_progress: Listener) -> str:
    defined = {node.name for node in parse_source(source).body if isinstance(node, ast.ClassDef | ast.FunctionDef)}
    if lacking := [name for name in _CONVENTION if name not in defined]:
        raise InputError(
            f"{path} does not define {lacking[0]}. Follow KernelBench's convention: a class Model, get_init_inputs() "
            "for its constructor's arguments, and get_inputs() for those of forward."
        )
    with sandbox.scratch_folder() as scratch:
        state = max_code.run_graph(max_code.Request(path, scratch / "out", scratch, on_progress))
        if others := state["tree"].sources.keys() - {path.resolve().name}:
            raise InputError(f"{path} imports {min(others)}. Put the module and all that it needs in one file.")
        status = next((one for one in state["result"].modules if one.name == "Model"), None)
        if not status or status.error is None or not status.jittable:
            raise InputError(
                f"Model in {path} cannot serve as a reference: {status.reason if status else 'it is no nn.Module'}. "
                "Write it as a JAX workload; `maxagent migrate` gives a start."
            )
        case = next(
            one.case for one in state["case_results"] if one.case.name == "Model" and one.parity.matches_as_given
        )
        weights = load_arrays(state["recording"].folder, case.weights_file)
        names = [name for name, array in weights.items() if array.dtype.kind == "f"]
    rewritten = state["draft"].rewritten
    migrated = rewritten.sources[path.resolve().name]
    library = support_source(name for used in rewritten.support_names.values() for name in used)
    # Inside a function, the library's names cannot clash with the user's.
    body = textwrap.indent(f"{library}\nreturn __import__('types').SimpleNamespace(**locals())\n", "    ")
    layers = (
        "# Its layers compute what PyTorch's of the same names do.\n"
        f"{HIDDEN_START}def _layers():\n{body}\n\n{support_alias(migrated)} = _layers()\n{HIDDEN_END}"
    )
    inlined = re.sub(rf"(?m)^import {SUPPORT_MODULE}\b.*\n", lambda _: layers, migrated, count=1)
    return f"{inlined}\n\nWEIGHTS = {names!r}\n{_INTERFACE.read_text(encoding='utf-8')}"
