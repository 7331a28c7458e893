"""The built-in seed kernels. They share code by importing it, but a kernel is one file, so that code is written in."""

import ast
import re
from pathlib import Path

from maxagent.source_files import read_source

_BORROWING = re.compile(r"from maxagent\.kernels\.([\w.]+) import (.+)\n")


def seed_in(folder: Path, backend: str) -> str | None:
    """`seed.py` is in Pallas for a TPU, which a CPU runs too."""
    names = [f"seed_{backend}.py", *["seed.py"] * (backend in ("tpu", "cpu"))]
    return next((_standalone(folder / name) for name in names if (folder / name).exists()), None)


def _standalone(file: Path) -> str:
    """What is borrowed goes before the file's first definition, and the imports that it needs join the others."""
    source = read_source(file)
    while borrowing := _BORROWING.search(source):
        other = _standalone(Path(__file__).parent / f"{borrowing[1].replace('.', '/')}.py")
        wanted = [name.split(" as ") for name in borrowing[2].split(", ")]
        code = "".join(_definitions(other, {names[0] for names in wanted}))
        for names in wanted:
            code = code.replace(f"def {names[0]}(", f"def {names[-1]}(")
        lines = (line for line in other.splitlines(keepends=True) if line.startswith(("import ", "from ")))
        imports = "".join(line for line in lines if line not in source and re.search(rf"\b{line.split()[-1]}\b", code))
        source = source[: borrowing.start()].rstrip() + "\n" + imports + source[borrowing.end() :]
        start = re.search(r"(?m)^(def |class |@)", source)
        place = start.start() if start else len(source)
        source = f"{source[:place].rstrip()}\n{code}\n\n{source[place:]}"
    return source


def _definitions(source: str, names: set[str]) -> list[str]:
    """The top-level statements that define `names` and what those use, each with the lines above it."""
    lines, statements, kept = source.splitlines(keepends=True), ast.parse(source).body, set()
    while found := [one for one in statements if one not in kept and _defined(one) & names]:
        kept.update(found)
        names |= {node.id for one in found for node in ast.walk(one) if isinstance(node, ast.Name)}
    ends = [0, *(one.end_lineno for one in statements)]
    return ["".join(lines[ends[place] : ends[place + 1]]) for place, one in enumerate(statements) if one in kept]


def _defined(statement: ast.stmt) -> set[str]:
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return {statement.name}
    targets = statement.targets if isinstance(statement, ast.Assign) else []
    return {node.id for target in targets for node in ast.walk(target) if isinstance(node, ast.Name)}
