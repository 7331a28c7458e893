"""The settings that the store keeps for each kind of run: all that it takes to repeat or to resume the run.

These are `TypedDict`s, so that a row is read and written back exactly as it is, whichever version wrote it. Some rows
lack the keys that are `NotRequired`. A new key must be marked so too, and then needs no new format of the store.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal, NotRequired, TypedDict, cast

from maxagent.runs.dispatch import StoredRanges

# Where the reference of a `maxagent kernel` job comes from. A `migrated` one was a PyTorch module.
ReferenceOrigin = Literal["given", "migrated", "model-written"]


class StoredWorkload(TypedDict):
    """The fields of a `Workload`, which `Workload(**stored)` gives back."""

    name: str
    source: str
    shape: dict[str, int]
    dtype: str | None
    seed_source: str | None
    grad: NotRequired[bool]


def stored_workload(workload: Any) -> StoredWorkload:
    """A `Workload` as the store keeps it. That class belongs to a layer above this one."""
    return cast(StoredWorkload, dataclasses.asdict(workload))


class StoredLlm(TypedDict):
    """The fields of an `Llm`, which `Llm(**stored)` gives back."""

    models: Sequence[str]
    endpoint: str | None
    max_tokens: int
    max_cost: float | None
    price: Sequence[float] | None
    timeout: float
    reply_tokens: int | None


class KernelJobSettings(TypedDict):
    """What `maxagent kernel write` or `port` was asked to do."""

    original: str | None  # The text of the CUDA or Triton kernel that is to be ported.
    reference: ReferenceOrigin
    interactive: bool
    attempts: int
    evaluations: int


class StoredShapes(TypedDict):
    """All the shapes and ranges for which a workload is searched. Each of those searches has a copy."""

    workload_number: int  # Within the job, which may have other workloads.
    ranges: list[StoredRanges]


class StoredTuning(TypedDict):
    """What `maxagent tune` needs to turn a candidate of its search into a patch."""

    plain_call: str  # A kernel file that calls the function as the user did, without its record of imports.
    has_reference: bool  # Or else the kernel at its defaults is the reference.
    paths: dict[str, str]  # Where each file that the seed imports was read.
    roots: dict[str, str]  # The folder in which a patch of each is applied.


class CheckSettings(TypedDict):
    """The settings of `maxagent check`, which every run that judges kernels has."""

    workload: StoredWorkload


class SearchSettings(CheckSettings):
    """The settings of a search. Most are the arguments of `maxagent.evolve`."""

    seed: int  # Of the random numbers.
    seed_source: str | None  # The kernel to start from. Without one, the search starts from drafts.
    timeout: float
    evaluations: int | None
    seconds: float | None
    stagnation: NotRequired[int | None]
    confirm_seconds: NotRequired[float]
    llm: NotRequired[StoredLlm | None]
    job: NotRequired[str]  # The runs that one command started have the same.
    shapes: NotRequired[StoredShapes]
    ray_address: NotRequired[str | None]
    kernel: NotRequired[KernelJobSettings]  # Only a run of `maxagent kernel` has this.
    tuning: NotRequired[StoredTuning]  # Only a run of `maxagent tune` has this.


class MigrationSettings(TypedDict, total=False):
    """The settings of `maxagent migrate` or `verify`. Until the run ends, it has only `llm`."""

    llm: StoredLlm
    only_verifies: bool
    tests: str | None  # The folder of the parity tests within `OUT`, if there is one.
    finished: str  # An ISO time. A run that was resumed may end after one that began later.
