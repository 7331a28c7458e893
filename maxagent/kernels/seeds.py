"""The built-in seed kernels. They share code by importing it, but a kernel is one file, so that code is written in."""

import ast
import re
from pathlib import Path

from maxagent.source_files import read_source, variables_in

_SHARED_IMPORT = re.compile(r"from maxagent\.kernels\.(?P<module>[\w.]+) import (?P<names>.+)\n")
_FIRST_DEFINITION = re.compile(r"^(def |class |@)", re.MULTILINE)


def seed_in(folder: Path, backend: str) -> str | None:
    """Return a workload's seed for a back end as one file that stands alone, or None if it has no such seed."""
    files = [folder / f"seed_{backend}.py"]
    if backend in ("tpu", "cpu"):  # `seed.py` is in Pallas for a TPU, which a CPU runs too.
        files.append(folder / "seed.py")
    return next((_standalone(file) for file in files if file.exists()), None)


def _standalone(file: Path) -> str:
    """Read a file, and replace each of its imports from `maxagent.kernels` by the code that it imports."""
    source = read_source(file)
    while statement := _SHARED_IMPORT.search(source):
        shared = _standalone(Path(__file__).parent / f"{statement['module'].replace('.', '/')}.py")
        code = _imported_code(shared, statement["names"])
        imports = _missing_imports(shared, code, source)
        source = source[: statement.start()].rstrip() + "\n" + imports + source[statement.end() :]
        first_definition = _FIRST_DEFINITION.search(source)
        position = first_definition.start() if first_definition else len(source)
        source = f"{source[:position].rstrip()}\n{code}\n\n{source[position:]}"
    return source


def _imported_code(shared: str, import_list: str) -> str:
    """Return the code of `shared` that a list such as `first, second as other` imports, under its new names."""
    new_names = {}
    for item in import_list.split(", "):
        name, _, alias = item.partition(" as ")
        new_names[name] = alias or name
    code = definitions(shared, set(new_names))
    for name, new_name in new_names.items():
        code = code.replace(f"def {name}(", f"def {new_name}(")
    return code


def _missing_imports(shared: str, code: str, source: str) -> str:
    """Return those import lines of `shared` that `code` needs and that `source` lacks."""
    missing = []
    for line in shared.splitlines(keepends=True):
        if line.startswith(("import ", "from ")) and line not in source:
            imported_name = line.split()[-1]
            if re.search(rf"\b{imported_name}\b", code):
                missing.append(line)
    return "".join(missing)


def definitions(source: str, names: set[str]) -> str:
    """Return the top-level statements that define `names` and what those use, each with the lines above it."""
    statements = ast.parse(source).body
    needed_names = set(names)
    kept: set[ast.stmt] = set()
    while found := {statement for statement in statements if _defined_names(statement) & needed_names} - kept:
        kept |= found
        for statement in found:
            needed_names |= variables_in(statement)

    lines = source.splitlines(keepends=True)
    kept_lines = []
    previous_end: int | None = 0
    for statement in statements:
        if statement in kept:
            kept_lines += lines[previous_end : statement.end_lineno]
        previous_end = statement.end_lineno
    return "".join(kept_lines)


def _defined_names(statement: ast.stmt) -> set[str]:
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return {statement.name}
    if isinstance(statement, ast.Assign):
        return {name for target in statement.targets for name in variables_in(target)}
    return set()
