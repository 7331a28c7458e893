"""What a job is asked to do, from arguments or from a TOML file."""

import re
import tomllib
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from maxagent.errors import InputError
from maxagent.evolve.budget import parse_duration
from maxagent.judge import DEFAULT_TIMEOUT, FULL_SHAPE_SECONDS
from maxagent.kernels.workload import built_in_workloads
from maxagent.source_files import read_source


class Plan(BaseModel):
    """One workload's search. The fields are the arguments of `evolve`; their aliases are the keys of a job file."""

    model_config = ConfigDict(frozen=True, extra="forbid", populate_by_name=True)

    workload: str | Path = Field(alias="name")
    target: str | None = None
    start_from: str | Path | None = Field(None, alias="from")
    shape: str | dict[str, int] | None = None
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
    def _durations(cls, value: Any) -> Any:
        return parse_duration(value) if isinstance(value, str) else value


def plans_for(name: str | Path, **options: Any) -> list[Plan]:
    """For a built-in, a workload file, a folder in JAXBench's layout, or a job file. `options` outrank the file's."""
    path = Path(name)
    if name in built_in_workloads() or not (path.is_dir() or path.suffix == ".toml"):
        return [Plan(name=name, **options)]
    if not path.is_dir():
        return _read_job(path, options)
    files = sorted(path.rglob("baseline.py"), key=_in_counting_order)
    if not files:
        raise InputError(f"The folder {path} holds no baseline.py. Give a folder in JAXBench's layout, or a file.")
    return [Plan(name=file, **options) for file in files]


def _in_counting_order(path: Path) -> list[Any]:
    return [int(part) if part.isdecimal() else part for part in re.split(r"([0-9]+)", str(path))]


def _read_job(path: Path, options: dict[str, Any]) -> list[Plan]:
    """Keys at the top hold for every `[[workload]]`. Paths count from the file's folder."""
    try:
        shared = tomllib.loads(read_source(path, "job"))
        tables = shared.pop("workload", None)
        if not isinstance(tables, list) or not tables or not all(isinstance(table, dict) for table in tables):
            raise InputError(f'The job file {path} names no workload. Add a [[workload]] table with name = "matmul".')
        plans = [Plan.model_validate(shared | table) for table in tables]
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"Cannot read the job file {path} ({error}). Fix that line.") from None
    except ValidationError as error:
        first, keys = error.errors()[0], ", ".join(one.alias or name for name, one in Plan.model_fields.items())
        raise InputError(f"In the job file {path}, {first['loc'][0]}: {first['msg']}. The keys are {keys}.") from None
    expanded = []
    for plan in plans:
        if Path(plan.workload).suffix == ".toml":
            raise InputError(f"The job file {path} names another, {plan.workload}. Name its workloads instead.")
        own = plan.model_dump(exclude={"workload"}) | {"start_from": plan.start_from and path.parent / plan.start_from}
        is_built_in = plan.workload in built_in_workloads()
        expanded += plans_for(plan.workload if is_built_in else path.parent / plan.workload, **own | options)
    return expanded
