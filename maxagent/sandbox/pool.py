"""Scheduling tasks on Ray. Ray only schedules: its tasks start confined children."""

import contextlib
import functools
import operator
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeVar

from maxagent.errors import Outage
from maxagent.sandbox.clusters import joined_cluster, private_cluster

Item = TypeVar("Item")
Result = TypeVar("Result")

_POLL_SECONDS = 5.0
# How long a missing node is waited for: until an autoscaler has started one, or else until one has restarted.
_SCALE_UP_SECONDS, _REJOIN_SECONDS = 900.0, 60.0
_WITHDRAWN = "withdrawn"  # The name under which the driver takes a ticket.
_LOST = "Ray lost each worker that took a task. Go on with `maxagent evolve --resume`."


def usable_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class TaskLost(Outage):
    """Every worker that took a task died, or the node that it had to run on."""


@dataclass(frozen=True)
class Node:
    """One machine of a cluster."""

    id: str
    resources: Mapping[str, float]
    group: str | None = None  # The autoscaler's name for its type.


class Pool:
    """Runs up to `slots` tasks at a time. Ray starts on entering the context and stops on leaving it.

    With an `address`, it joins that cluster instead, and has a slot for each of its CPUs.
    """

    def __init__(self, slots: int, address: str | None = None) -> None:
        self.slots, self._address = slots, address
        self._cleanup = contextlib.ExitStack()

    def __enter__(self) -> Self:
        if self._address:
            self.slots = self._cleanup.enter_context(joined_cluster(self._address))
        else:
            self._cleanup.enter_context(private_cluster(self.slots))
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()

    def map(
        self, function: Callable[[Item], Result], items: Sequence[Item], *, exclusive: bool = False
    ) -> Iterator[Result]:
        """The function's results, in the order of `items`."""
        tasks = [self.submit(function, item, exclusive=exclusive) for item in items]
        return (task() for task in tasks)

    def submit(
        self, function: Callable[[Item], Result], item: Item, *, exclusive: bool = False
    ) -> Callable[[], Result]:
        """Calling what it returns waits for the result. Ray runs a task again if its worker or its node is lost.

        An `exclusive` task has the pool to itself, as timing needs.
        """
        return functools.partial(self._awaited, self._launch(function, item, self.slots if exclusive else 1, {}, None))

    def _launch(
        self, function: Callable[[Any], Any], item: Any, cpus: int, resources: Mapping[str, float], node: Node | None
    ) -> Any:
        """Start a task. If it needs a node's `resources` it is not retried, since it would queue with no limit."""
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        others = dict(resources)
        placement = NodeAffinitySchedulingStrategy(node.id, soft=False) if node else "DEFAULT"
        # Nothing is cancelled: Ray aborts if a cancel races with the task's end, and leaving the pool ends them all.
        options = {"num_cpus": cpus, "num_gpus": others.pop("GPU", 0), "scheduling_strategy": placement}
        retries = {"max_retries": 0} if resources else {}
        return self._remote.options(**options, **retries, resources=others).remote(function, item)

    def _awaited(self, reference: Any) -> Any:
        """A task's result. It gives up once no node has a CPU, for which Ray itself would wait for ever."""
        import ray

        last_seen = time.monotonic()
        while not ray.wait([reference], timeout=_POLL_SECONDS)[0]:
            if any(node.resources.get("CPU") for node in self.nodes()):
                last_seen = time.monotonic()
            elif time.monotonic() - last_seen > self.patience():
                raise Outage("The cluster has no node with a CPU. Add one, and go on with `maxagent evolve --resume`.")
        return _result(reference)

    @functools.cached_property
    def _remote(self) -> Any:
        import ray

        return ray.remote(_call)

    def nodes(self) -> list[Node]:
        """The nodes that are alive."""
        import ray

        return [
            Node(node["NodeID"], node["Resources"], node["Labels"].get("ray.io/node-group"))
            for node in ray.nodes()
            if node["Alive"]
        ]

    def is_autoscaled(self) -> bool:
        return any(node.group for node in self.nodes())

    def patience(self) -> float:
        """For how many seconds a missing node is worth waiting."""
        return _SCALE_UP_SECONDS if self.is_autoscaled() else _REJOIN_SECONDS

    def on_node(self, function: Callable[[], Result], node: Node) -> Result:
        """What `function` returns on that node. It takes no slot."""
        answer: Result = _result(self._launch(operator.call, function, 0, {}, node))
        return answer

    def on_each_node(self, function: Callable[[], Result]) -> list[Result]:
        """What `function` returns on each node that has slots, unless that is lost meanwhile."""
        nodes = [node for node in self.nodes() if node.resources.get("CPU")]
        tasks = [self._launch(operator.call, function, 0, {}, node) for node in nodes]
        answers: list[Result] = []
        for task in tasks:
            with contextlib.suppress(TaskLost):
                answers.append(_result(task))
        return answers

    def start_where_free(
        self,
        function: Callable[[Item], Result],
        item: Item,
        choices: Sequence[tuple[Node, Mapping[str, float]]],
        seconds: float,
    ) -> tuple[Node, Callable[[], Result]] | None:
        """Run a task where those resources are first free. Returns that node, and a call that gives the result.

        None if the task has not started within `seconds`, or by the time that a node with such resources joins or
        leaves. It then never runs.
        """
        import ray

        kinds = {kind for _, resources in choices for kind in resources}

        def suppliers() -> set[str]:
            return {node.id for node in self.nodes() if kinds & node.resources.keys()}

        # A copy queues on each node. Only the one that gets the ticket runs, so none has to be cancelled.
        ticket, known, deadline = self._new_ticket(), suppliers(), time.monotonic() + seconds
        tasks = {
            node.id: self._launch(functools.partial(_if_first, ticket, node.id, function), item, 0, resources, node)
            for node, resources in choices
        }
        ended: list[Any] = []
        while not ended and (left := deadline - time.monotonic()) > 0 and suppliers() == known:
            ended = ray.wait(list(tasks.values()), timeout=min(left, _POLL_SECONDS))[0]
        holder = _result(ticket.take.remote(_WITHDRAWN))
        if holder == _WITHDRAWN and ended:  # It failed before it could ask, and its result says why.
            holder = next(name for name, task in tasks.items() if task in ended)
        if holder == _WITHDRAWN:
            ray.kill(ticket)
            return None
        node = next(node for node, _ in choices if node.id == holder)
        return node, functools.partial(_result_of_holder, tasks[holder], ticket)

    def _new_ticket(self) -> Any:
        import ray

        return ray.remote(_Ticket).options(num_cpus=0).remote()

    def demand(self, resources: Mapping[str, float]) -> None:
        """Have an autoscaler start a node with them. Unlike Ray's `request_resources`, this ends when the job does."""
        self._launch(bool, None, 0, resources, None)


class _Ticket:
    """An actor that names the first who asked for it."""

    def __init__(self) -> None:
        self._holder: str | None = None

    def take(self, name: str) -> str:
        self._holder = self._holder or name
        return self._holder


def _if_first(ticket: Any, name: str, function: Callable[[Item], Result], item: Item) -> list[Result]:
    """A list of the function's result, which is empty if another task holds the ticket or the ticket is gone."""
    try:
        is_first = _result(ticket.take.remote(name)) == name
    except TaskLost:
        is_first = False
    return [function(item)] if is_first else []


def _result_of_holder(task: Any, ticket: Any) -> Any:
    import ray

    try:
        results = _result(task)
    finally:
        ray.kill(ticket)  # The copies that still queue would keep its process alive.
    if not results:
        raise TaskLost(_LOST)
    return results[0]


def _result(reference: Any) -> Any:
    import ray

    try:
        return ray.get(reference)
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, ImportError):
            raise Outage(f"A worker cannot start ({error.cause}). Install this maxagent on every node.") from None
        raise error.cause from None
    except (
        ray.exceptions.WorkerCrashedError,
        ray.exceptions.NodeDiedError,
        ray.exceptions.RayActorError,
        ray.exceptions.TaskUnschedulableError,
    ):
        raise TaskLost(_LOST) from None
    except ray.exceptions.RayError as error:
        raise Outage(f"Ray has failed ({type(error).__name__}). Go on with `maxagent evolve --resume`.") from None


def _call(function: Callable[[Any], Any], item: Any) -> Any:
    return function(item)
