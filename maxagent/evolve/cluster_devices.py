"""Finding a target's devices on a Ray cluster whose nodes come and go, and measuring on one of them."""

import contextlib
import functools
import time
from collections.abc import Callable

from maxagent.evolve.evaluation import PendingResult
from maxagent.judge import DEVICE_BUSY_SECONDS, CheckResult, is_present
from maxagent.kernels.hardware import Chip, TpuChip
from maxagent.progress import Listener, Update
from maxagent.sandbox import Node, Outage, Pool, TaskLost

_POLL_SECONDS = 2.0
_MOST_LOSSES = 3  # Of a worker or a node, during one measurement.


class ClusterDevices:
    """The cluster's nodes that have `chip`.

    Each node is asked, since Ray counts all GPUs alike and cannot name every kind.
    """

    def __init__(self, pool: Pool, name: str, chip: Chip, on_progress: Listener) -> None:
        self.name = name
        self._pool = pool
        self._chip = chip
        self._on_progress = on_progress
        self._resource = "TPU" if isinstance(chip, TpuChip) else "GPU"
        self._is_usable: dict[str, bool] = {}  # By a node's id.
        self._had_device = False
        self._deadline: float | None = None  # While the cluster has been asked for a node.

    def is_offered(self, *, waits: bool) -> bool:
        """Whether the cluster has ever had such a device. If not, an autoscaler is asked, and with `waits` awaited."""
        if self._had_device:
            return True
        return bool(self._nodes(waits=waits and self._pool.is_autoscaled()))

    def measure(self, evaluate: Callable[[str], CheckResult], source: str) -> CheckResult:
        """Run `evaluate(source)` on a node with the device. Raises `Outage` if none is left, or none comes free."""
        for _ in range(_MOST_LOSSES):
            with contextlib.suppress(TaskLost):
                return self._measure_on_a_working_node(evaluate, source)
        raise Outage(f"The cluster keeps losing its {self.name} nodes. Go on with `maxagent evolve --resume`.")

    def _measure_on_a_working_node(self, evaluate: Callable[[str], CheckResult], source: str) -> CheckResult:
        while True:
            node, wait_for_result = self._start(evaluate, source)
            try:
                return wait_for_result()
            except TaskLost:  # This kind of `Outage` says nothing against the device.
                raise
            except Outage:  # Its device does not work, and another node's may.
                self._is_usable[node.id] = False
                if not self._live_nodes():
                    raise

    def _start(self, evaluate: Callable[[str], CheckResult], source: str) -> tuple[Node, PendingResult]:
        """Start on the first node whose device is free."""
        deadline = time.monotonic() + DEVICE_BUSY_SECONDS
        while time.monotonic() < deadline:
            if not (nodes := self._nodes(waits=True)):
                raise Outage(
                    f"The cluster has lost its {self.name}, and no other came. Add a node with one, and go on with "
                    "`maxagent evolve --resume`."
                )
            choices = [(node, self._share_of(node)) for node in nodes]
            if started := self._pool.start_where_free(evaluate, source, choices, deadline - time.monotonic()):
                return started
        raise Outage(
            f"Other jobs have held every {self.name} of the cluster for {DEVICE_BUSY_SECONDS / 60:g} minutes. Free "
            "one, and go on with `maxagent evolve --resume`."
        )

    def _share_of(self, node: Node) -> dict[str, float]:
        """What a measurement reserves: one GPU, or all of a node's TPUs, which serve one process at a time."""
        return {"TPU": node.resources["TPU"]} if self._resource == "TPU" else {"GPU": 1}

    def _nodes(self, *, waits: bool) -> list[Node]:
        """The usable nodes. If there is none, this asks for one, and with `waits` gives it some time to join."""
        while not (nodes := self._live_nodes()):
            if self._deadline is None:
                self._deadline = time.monotonic() + self._pool.patience()
                self._ask_for_a_node()
            if not waits or time.monotonic() >= self._deadline:
                return []
            self._on_progress(Update(f"Waiting for the cluster to get its {self.name}"))
            time.sleep(_POLL_SECONDS)
        self._had_device = True
        self._deadline = None
        return nodes

    def _live_nodes(self) -> list[Node]:
        """The nodes that are usable at this moment. Each new one is asked once whether it has the chip."""
        nodes = [node for node in self._pool.nodes() if node.resources.get(self._resource)]
        for node in nodes:
            if node.id not in self._is_usable:
                with contextlib.suppress(TaskLost):
                    self._is_usable[node.id] = self._pool.on_node(functools.partial(is_present, self._chip), node)
        return [node for node in nodes if self._is_usable.get(node.id)]

    def _ask_for_a_node(self) -> None:
        message = (
            f"The cluster has no {self.name} that JAX can drive, so nothing is measured until one joins. "
            "An autoscaler, if there is one, has been asked for it."
        )
        self._on_progress(Update(message, notable=True))
        if kind := self._chip.accelerator_type:
            self._pool.demand({self._resource: 1, f"accelerator_type:{kind}": 0.001})
        self._pool.demand({self._resource: 1})  # An autoscaler's node types seldom state their kind.
