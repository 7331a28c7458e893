"""A model's source with kernels called from it."""

import ast
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from maxagent.judge.protocol.task import Platform
from maxagent.optimization.protocol.names import EMITTED_MODULES, KERNELS_PACKAGE
from maxagent.optimization.protocol.profiles import Coverage, HotSpot
from maxagent.source_files import encode_like, encode_source, parse_source, read_source, unified_diff

_EMITTED = Path(__file__).with_name("emitted")
_KEEPING_BYTES = "surrogateescape"


@dataclass(frozen=True)
class PatchKernel:
    """The kernel that is to stand in for a hot spot: the id of its candidate, its source, and where it is right."""

    spot: HotSpot
    candidate: str
    source: str
    coverage: Coverage
    has_backward: bool = False

    @property
    def module(self) -> str:
        """Its name within the patch's package."""
        return f"{self.spot.name}_kernel"

    @property
    def traces(self) -> str:
        """The name of the module that says what code it stands in for."""
        return f"{self.spot.name}_traces"


class _Insertion(NamedTuple):
    """Text to put into a file. Lines count from 1, and columns count bytes."""

    line: int
    column: int
    text: str


def patched_files(root: Path, kernels: Sequence[PatchKernel], platform: Platform) -> dict[str, bytes]:
    """The content of each file that the patch adds to the model in `root`, or changes in it."""
    files = {
        f"{KERNELS_PACKAGE}/__init__.py": _package_source(kernels, platform).encode(),
        **{f"{KERNELS_PACKAGE}/{name}.py": (_EMITTED / f"{name}.py").read_bytes() for name in EMITTED_MODULES},
        **{f"{KERNELS_PACKAGE}/{kernel.traces}.py": _traces_source(kernel.coverage).encode() for kernel in kernels},
        **{f"{KERNELS_PACKAGE}/{kernel.module}.py": encode_source(kernel.source) for kernel in kernels},
    }
    for path in {kernel.spot.site.file for kernel in kernels}:
        spots = [kernel.spot for kernel in kernels if kernel.spot.site.file == path]
        files[path] = encode_like((root / path).read_bytes(), _with_calls(read_source(root / path), spots))
    return files


def as_patch(root: Path, files: Mapping[str, bytes]) -> bytes:
    """A diff for `patch -p1` or `git apply` in `root`. A file's bytes pass through, whatever its encoding."""
    diffs = []
    for path, new in sorted(files.items()):
        name = f"{path}\t" if " " in path else path  # The tab tells `patch` where such a name ends.
        if (root / path).exists():
            old, old_name = (root / path).read_bytes(), f"a/{name}"
        else:
            old, old_name = b"", "/dev/null"
        old_text, new_text = old.decode(errors=_KEEPING_BYTES), new.decode(errors=_KEEPING_BYTES)
        diffs.append(unified_diff(old_text, new_text, old_name, f"b/{name}"))
    return "".join(diffs).encode(errors=_KEEPING_BYTES)


def _package_source(kernels: Sequence[PatchKernel], platform: Platform) -> str:
    """The `__init__.py` of the patch's package, which has a `dispatch.Kernel` for each hot spot."""
    device_kind = platform.chip.device_kind if platform.chip else None
    lines = ['"""Kernels for this model."""', ""]
    lines += [f"from . import {kernel.module}, {kernel.traces}" for kernel in kernels]
    lines.append("from .dispatch import BatchAxes, Checked, Kernel, Size")
    for kernel in kernels:
        coverage = kernel.coverage
        sizes = [f"Size{size.input, size.axis, size.smallest, size.largest, size.step}" for size in coverage.sizes]
        lines += [
            "",
            f"# Candidate {kernel.candidate}, for {coverage.describe()}.",
            f"{kernel.spot.name} = Kernel(",
            f"    {kernel.module}.workload,",
            "    Checked(",
            f"        {kernel.traces}.TRACES,",
            f"        sizes=[{', '.join(sizes)}],",
            f"        outputs={coverage.outputs},",
            f"        batch_axes={f'BatchAxes{coverage.batch_axes}' if coverage.batch_axes else None},",
            f"        has_backward={kernel.has_backward},",
            "    ),",
            f"    platform={platform.name!r},",
            f"    device_kind={device_kind!r},",
            ")",
        ]
    return "\n".join(lines) + "\n"


def _traces_source(coverage: Coverage) -> str:
    """The module that holds a kernel's `Checked.traces`."""
    lines = ['"""The code that the kernel was checked against: each structure of its trace, with all its numbers."""']
    lines += ["", "# fmt: off", "TRACES = {"]
    for structure, numbers in coverage.traces.items():
        lines.append(f'    "{structure}": lambda {", ".join(size.name for size in coverage.sizes)}: [')
        lines += textwrap.wrap(
            ", ".join(numbers), 120, initial_indent=" " * 8, subsequent_indent=" " * 8, break_on_hyphens=False
        )
        lines.append("    ],")
    return "\n".join([*lines, "}", ""])


def _with_calls(source: str, spots: Sequence[HotSpot]) -> str:
    """Decorate each hot method with its kernel, and wrap each hot expression in a call of its kernel."""
    lines = source.encode().split(b"\n")
    insertions = [_Insertion(_line_after_imports(source), 0, f"import {KERNELS_PACKAGE}\n")]
    for spot in spots:
        line, column, end_line, end_column = spot.site.span
        kernel = f"{KERNELS_PACKAGE}.{spot.name}"
        if spot.site.is_method:
            indent = lines[line - 1][:column].decode()
            insertions.append(_Insertion(line, column, f"@{kernel}.method\n{indent}"))
        else:
            insertions += [_Insertion(line, column, f"{kernel}(lambda: "), _Insertion(end_line, end_column, ")")]
    for line, column, text in sorted(insertions, reverse=True):  # From the end, so that each place still holds.
        lines[line - 1] = lines[line - 1][:column] + text.encode() + lines[line - 1][column:]
    return b"\n".join(lines).decode()


def _line_after_imports(source: str) -> int:
    """The line after the docstring and the imports at the top."""
    line = 1
    for node in parse_source(source).body:
        is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
        if not is_docstring and not isinstance(node, ast.Import | ast.ImportFrom):
            break
        line = (node.end_lineno or 0) + 1
    return line
