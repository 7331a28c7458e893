"""What a job is asked to do, from arguments or from a TOML file."""

import re
import tomllib
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from maxagent.errors import InputError
from maxagent.evolve.budget import parse_duration
from maxagent.judge import DEFAULT_TIMEOUT, FULL_SHAPE_SECONDS
from maxagent.kernels.functions.calls import function_in_folder, names_function
from maxagent.kernels.workload import built_in_workloads
from maxagent.source_files import read_source


class Plan(BaseModel):
    """One workload's search. The fields are the arguments of `evolve`; their aliases are the keys of a job file."""

    model_config = ConfigDict(frozen=True, extra="forbid", populate_by_name=True)

    workload: str | Path = Field(alias="name")
    target: str | None = None
    start_from: str | Path | None = Field(None, alias="from")
    shape: str | dict[str, int | str] | list[str | dict[str, int | str]] | None = None
    dtype: str | None = None
    grad: bool = False
    evaluations: int | None = None
    seconds: float | None = Field(None, alias="time")
    stagnation: int | None = None
    confirm_seconds: float = Field(FULL_SHAPE_SECONDS, alias="confirm-time")
    seed: int = 0
    timeout: float = DEFAULT_TIMEOUT

    @field_validator("seconds", "confirm_seconds", mode="before")
    @classmethod
    def _parse_durations(cls, value: Any) -> Any:
        return parse_duration(value) if isinstance(value, str) else value


def plans_for(name: str | Path, **options: Any) -> list[Plan]:
    """The plans for a built-in, a workload file, a function, a folder in JAXBench's layout, or a job file.

    `options` are fields of `Plan`, and outrank those of a job file.
    """
    path = Path(name)
    if name in built_in_workloads() or names_function(name) or not (path.is_dir() or path.suffix.lower() == ".toml"):
        return [Plan(name=name, **options)]
    if not path.is_dir():
        return _plans_of_job(path, options)
    files = sorted(path.rglob("baseline.py"), key=_in_counting_order)
    if not files:
        raise InputError(f"The folder {path} holds no baseline.py. Give a folder in JAXBench's layout, or a file.")
    return [Plan(name=file, **options) for file in files]


def _in_counting_order(path: Path) -> list[Any]:
    """A key that sorts `9_norm` before `10_conv`."""
    return [int(part) if part.isdecimal() else part for part in re.split(r"([0-9]+)", str(path))]


def _plans_of_job(path: Path, options: dict[str, Any]) -> list[Plan]:
    """The plans that a job file stands for. Its paths count from its own folder."""
    plans = []
    for entry in _read_job(path):
        if Path(entry.workload).suffix.lower() == ".toml":
            raise InputError(f"The job file {path} names another, {entry.workload}. Name its workloads instead.")
        workload = _in_folder(entry.workload, path.parent)
        fields = entry.model_dump(exclude={"workload"})
        if entry.start_from:
            fields["start_from"] = path.parent / entry.start_from
        plans += plans_for(workload, **(fields | options))
    return plans


def _in_folder(workload: str | Path, folder: Path) -> str | Path:
    if names_function(workload):
        return function_in_folder(str(workload), folder)
    return workload if workload in built_in_workloads() else folder / workload


def _read_job(path: Path) -> list[Plan]:
    """A job file's `[[workload]]` tables as they are written. The keys at its top hold for all of them."""
    try:
        shared = tomllib.loads(read_source(path, "job"))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"Cannot read the job file {path} ({error}). Fix that line.") from None
    tables = shared.pop("workload", None)
    if not isinstance(tables, list) or not tables or not all(isinstance(table, dict) for table in tables):
        raise InputError(f'The job file {path} names no workload. Add a [[workload]] table with name = "matmul".')
    try:
        return [Plan.model_validate(shared | table) for table in tables]
    except ValidationError as error:
        first = error.errors()[0]
        keys = ", ".join(field.alias or name for name, field in Plan.model_fields.items())
        raise InputError(f"In the job file {path}, {first['loc'][0]}: {first['msg']}. The keys are {keys}.") from None
