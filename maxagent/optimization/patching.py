"""A migrated model's source with kernels called from it."""

import ast
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from maxagent.judge.protocol.task import Platform
from maxagent.optimization.records import HotSpot
from maxagent.source_files import encode_like, encode_source, parse_source, read_source, unified_diff

PACKAGE = "fast_kernels"

_AS_IT_IS = "surrogateescape"


@dataclass(frozen=True)
class Winner:
    spot: HotSpot
    candidate: str
    source: str


def patched_files(root: Path, winners: Sequence[Winner], platform: Platform) -> dict[str, bytes]:
    """Those that are new or changed."""
    device = f"{platform.name!r}, {platform.chip and platform.chip.device_kind!r}"
    imports = "".join(f"from {PACKAGE} import {one.spot.name}_kernel\n" for one in winners)
    entries = "".join(
        f"\n# Candidate {one.candidate}.\n"
        f"{one.spot.name} = Kernel(\n    {one.spot.name}_kernel.workload, {one.spot.fingerprint!r}, {device},\n"
        f"    shapes={one.spot.shapes or None},\n)\n"
        for one in winners
    )
    index = f'"""Kernels for this model."""\n\n{imports}from {PACKAGE}.dispatch import Kernel\n{entries}'
    files = {
        f"{PACKAGE}/__init__.py": index.encode(),
        f"{PACKAGE}/dispatch.py": (Path(__file__).parent / "emitted" / "dispatch.py").read_bytes(),
        **{f"{PACKAGE}/{one.spot.name}_kernel.py": encode_source(one.source) for one in winners},
    }
    for path in {one.spot.site.file for one in winners}:
        spots = [one.spot for one in winners if one.spot.site.file == path]
        files[path] = encode_like((root / path).read_bytes(), _with_calls(read_source(root / path), spots))
    return files


def _with_calls(source: str, spots: Sequence[HotSpot]) -> str:
    lines = source.encode().split(b"\n")
    insertions = [(_place_for_import(source), 0, f"import {PACKAGE}\n")]
    for spot in spots:
        line, column, end_line, end_column = spot.site.span
        if spot.site.is_method:
            insertions.append((line, column, f"@{PACKAGE}.{spot.name}.method\n{lines[line - 1][:column].decode()}"))
        else:
            insertions += [(line, column, f"{PACKAGE}.{spot.name}(lambda: "), (end_line, end_column, ")")]
    for line, column, text in sorted(insertions, reverse=True):
        lines[line - 1] = lines[line - 1][:column] + text.encode() + lines[line - 1][column:]
    return b"\n".join(lines).decode()


def _place_for_import(source: str) -> int:
    """The line after the docstring and the imports at the top."""
    line = 1
    for node in parse_source(source).body:
        if not isinstance(node, ast.Import | ast.ImportFrom) and not (
            isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
        ):
            break
        line = (node.end_lineno or 0) + 1
    return line


def as_patch(root: Path, files: Mapping[str, bytes]) -> bytes:
    """For `patch -p1` or `git apply` in `root`. A file's bytes pass through, whatever its encoding."""
    parts = []
    for path, content in sorted(files.items()):
        exists, end = (root / path).exists(), "\t" * (" " in path)
        old = (root / path).read_bytes() if exists else b""
        names = f"a/{path}{end}" if exists else "/dev/null", f"b/{path}{end}"
        parts.append(unified_diff(old.decode(errors=_AS_IT_IS), content.decode(errors=_AS_IT_IS), *names))
    return "".join(parts).encode(errors=_AS_IT_IS)
