"""The kernel file that a search tunes in the place of the user's function. It calls that, and has only the knobs."""

import collections
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from maxagent.kernels.functions.calls import FunctionCall
from maxagent.kernels.functions.sources import FileWriter, Invocation, Passed
from maxagent.kernels.imports.record import with_record, with_replacements
from maxagent.tuning.literals import Literal
from maxagent.tuning.protocol import ArgumentValue


@dataclass(frozen=True)
class Tunable:
    """A literal that becomes a knob. If it `is_argument`, the file of its place is the keyword that it is passed by."""

    literal: Literal
    choices: list[Any]
    is_argument: bool


@dataclass(frozen=True)
class ThinKernel:
    """The file's source, its knobs by name, and the real path of each file that it imports."""

    source: str
    knobs: dict[str, Tunable]
    paths: dict[str, Path]


def write_thin_kernel(
    call: FunctionCall, invocation: Invocation, tunables: Sequence[Tunable], arguments: Mapping[str, ArgumentValue]
) -> ThinKernel:
    """A knob that is written in one of the user's files is set there, in the copy that the file imports."""
    knobs = dict(zip(_knob_names(tunables), tunables, strict=True))
    writer = FileWriter(set(knobs))
    in_arguments = {knob.literal.place: name for name, knob in knobs.items() if knob.is_argument}
    codes = with_replacements({keyword: value.code for keyword, value in arguments.items()}, in_arguments)
    passed = []
    for keyword in filter(codes.__contains__, arguments):
        for name, module in arguments[keyword].modules.items():
            writer.add_import(module, name, name, call)
            writer.defined.add(name)
        passed.append(Passed(keyword, codes[keyword], call))

    constants = "".join(f"{name} = {knob.literal.value!r}\n" for name, knob in knobs.items())
    table = "".join(f'    "{name}": {knob.choices!r},\n' for name, knob in knobs.items())
    function = writer.calling(call, invocation.with_keywords(passed))
    text = writer.text(f"{call.module}.{call.function}, with its knobs.", f"{constants}KNOBS = {{\n{table}}}", function)
    search = writer.search()
    places = {name: knob.literal.place for name, knob in knobs.items() if not knob.is_argument}
    imports = search.imports_of(text).model_copy(update={"places": places})
    return ThinKernel(with_record(text, imports), knobs, search.found)


def _knob_names(tunables: Sequence[Tunable]) -> list[str]:
    seen: collections.Counter[str] = collections.Counter()
    names = []
    for tunable in tunables:
        name = tunable.literal.label.upper().lstrip("_")
        name = name if name.isidentifier() else f"SIZE_{name}"
        seen[name] += 1
        names.append(name if seen[name] == 1 else f"{name}__{seen[name]}")
    return names
