"""What tuning asks of its children, which import the kernel and only trace it. No verdict rests on their replies."""

from dataclasses import dataclass

from pydantic import BaseModel

from maxagent.judge.protocol.task import Platform, Task


@dataclass(frozen=True)
class KernelRequest:
    """A thin kernel file, and what to trace it for. With `grad`, its backward pass is traced too."""

    task: Task
    platform: Platform
    source: str
    grad: bool


@dataclass(frozen=True)
class SurveyRequest(KernelRequest):
    """Asks what happens when the file calls `function`, which it has imported from `module`."""

    module: str
    function: str


class Code(BaseModel):
    """An expression, and the module of each name that must be imported for it. That of a module is empty."""

    code: str
    modules: dict[str, str] = {}


class ArgumentValue(Code):
    """The value of a parameter."""

    is_given: bool  # The user wrote it in the call. Or else it is a default, or what the function chose.


class Survey(BaseModel):
    """The arguments that can be passed by keyword without changing the program, and the functions that ran."""

    arguments: dict[str, ArgumentValue]
    functions: dict[str, list[str]]  # Their names, by module.


class Trials(BaseModel):
    """For each of a file's knobs, the positions of the choices that are worth judging."""

    kept: dict[str, list[int]]


class Call(BaseModel):
    """The first call of the function that starts on a `line` of an imported `file`. That is empty for the thin one."""

    file: str
    line: int
    tests: list[Code]  # They hold for arguments like those of this call.
    parameters: dict[str, Code]
    outer_values: dict[str, Code]  # What it reads from its module, by the expression that does.


class Calls(BaseModel):
    """The calls of the functions that were given arrays, in order."""

    calls: list[Call]
