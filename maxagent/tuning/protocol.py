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


class ArgumentValue(BaseModel):
    """The value of a parameter as code, and the module of each name in that code."""

    code: str
    modules: dict[str, str]
    is_given: bool  # The user wrote it in the call. Or else it is a default, or what the function chose.


class Survey(BaseModel):
    """The arguments that can be passed by keyword without changing the program, and the functions that ran."""

    arguments: dict[str, ArgumentValue]
    functions: dict[str, list[str]]  # Their names, by module.


class Trials(BaseModel):
    """For each of a file's knobs, the positions of the choices that are worth judging."""

    kept: dict[str, list[int]]
