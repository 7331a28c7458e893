"""`maxagent mcp`: the verifier, the judge and the search as tools for a coding agent. They call no model themselves."""

import functools
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError

from maxagent import __version__, sandbox
from maxagent.errors import InputError
from maxagent.evolve import Plan, add_runs, parse_duration
from maxagent.judge import check as check_kernel
from maxagent.leaderboard import leaderboard
from maxagent.migration import api as migration_api
from maxagent.runs import DEFAULT_FOLDER, Store
from maxagent.sandbox.environment import IMPORT_THIS_MAXAGENT

_LOG_FILE = "evolve.log"
_LOG_SHOWN = 1000  # Characters.
_INSTRUCTIONS = (
    "A kernel is a standalone Python file that defines workload(*inputs) in JAX or Pallas. A workload is a built-in's "
    "name, or a file that defines create_inputs() and workload(*inputs). Give absolute paths. A result's "
    "`evidence` says whether its time is measured or estimated, and its `basis` whether the kernel was compiled for "
    "the chip or only lowered by JAX. Compare times only where both are the same."
)


class McpTools:
    """Each public method is a tool. The client's model reads its docstring and signature."""

    def __init__(self, runs: Path, allow_unconfined: bool) -> None:
        self._runs = runs.resolve()
        self._allow_unconfined = allow_unconfined
        self._searches: dict[str, subprocess.Popen[bytes]] = {}

    def migrate(
        self, source: str, out: str | None = None, examples: str | None = None, include: list[str] | None = None
    ) -> dict[str, Any]:
        """Rewrite a PyTorch folder or file as Flax NNX, and verify each module. The source is never changed.

        `include` names installed libraries, such as transformers or timm, whose layers are to be migrated too.
        """
        return dict(
            migration_api.migrate(source, out, examples=examples, include=include or (), runs=self._runs).to_json()
        )

    def verify(self, out: str) -> dict[str, Any]:
        """Check a migrated folder against its PyTorch source again, after editing it."""
        sandbox.require_confinement(self._allow_unconfined)
        return dict(migration_api.verify(out, runs=self._runs).to_json())

    def check(
        self, workload: str, kernel: str, target: str | None = None, shape: str | None = None, grad: bool = False
    ) -> dict[str, Any]:
        """Judge a kernel file: its verdict, time, basis and diagnosis. Targets include cpu, tpu-v6e and h100."""
        place: dict[str, Any] = {"runs": self._runs, "allow_unconfined": self._allow_unconfined}
        return dict(check_kernel(workload, kernel, target=target, shape=shape, grad=grad, **place).to_json())

    def evolve_start(
        self,
        workload: str,
        target: str | None = None,
        start_from: str | None = None,
        shape: str | None = None,
        evaluations: int | None = None,
        time: str | None = None,
    ) -> dict[str, Any]:
        """Start a search for a faster kernel, which outlives this server, and return its run. `time` is like 2h."""
        limits: dict[str, Any] = {"evaluations": evaluations, "seconds": time and parse_duration(time)}
        plan = Plan.model_validate({"name": workload, "target": target, "from": start_from, "shape": shape, **limits})
        with Store(self._runs) as store:
            run = add_runs(store, [plan], None, self._allow_unconfined, None)[0]  # A range has two.
        self._searches[run.id] = self._start_search(run.id)
        return {"run": run.id}

    def evolve_poll(self, run: str) -> dict[str, Any]:
        """A search's state (running, finished or stopped), its best candidate so far, and the end of its log."""
        with Store(self._runs, create=False) as store:
            run_id = store.search_run(run).id
            is_running = self._is_running(run_id, store)
            search = store.search_run(run_id)  # Read afterwards, so that one which has just ended has its result.
            best, count = store.best_candidate(search), store.count(search)
        state_once_ended = "finished" if search.result else "stopped"
        state = "running" if is_running else state_once_ended
        best_json = best.to_json() if best else None
        return {"run": run_id, "state": state, "evaluations": count, "best": best_json, "log": self._log_end(run_id)}

    def leaderboard(self, run: str | None = None, limit: int = 10) -> dict[str, Any]:
        """The best candidates of a run, by default the latest. Each has the path of its source."""
        board = leaderboard(run, runs=self._runs).to_json()
        return board | {"candidates": board["candidates"][: max(limit, 0)]}

    def _start_search(self, run_id: str) -> subprocess.Popen[bytes]:
        """Resume a stored run with the command line, in a session of its own."""
        start = f"{IMPORT_THIS_MAXAGENT}; from maxagent.cli import main; main()"
        command = [sys.executable, "-P", "-c", start, "evolve", "--resume", run_id, "--runs", str(self._runs)]
        command.append("--no-llm")
        if self._allow_unconfined:
            command.append("--allow-unconfined")
        (self._runs / run_id).mkdir(exist_ok=True)
        with (self._runs / run_id / _LOG_FILE).open("wb") as log:
            return subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True)

    def _is_running(self, run_id: str, store: Store) -> bool:
        """A search of our own counts from its start, before it has claimed its run."""
        if process := self._searches.get(run_id):
            return process.poll() is None
        return store.is_claimed(run_id)

    def _log_end(self, run_id: str) -> str:
        try:
            return (self._runs / run_id / _LOG_FILE).read_text(encoding="utf-8", errors="replace")[-_LOG_SHOWN:]
        except OSError:
            return ""


def _with_tool_errors(tool: Callable[..., Any]) -> Callable[..., Any]:
    """Raise an `InputError` as a `ToolError`. The server hides the message of any other exception from its client."""

    @functools.wraps(tool)
    def call(*arguments: Any, **options: Any) -> Any:
        try:
            return tool(*arguments, **options)
        except InputError as error:
            raise ToolError(str(error)) from None

    return call


def serve_mcp(*, runs: str | Path = DEFAULT_FOLDER, allow_unconfined: bool = False) -> None:
    """Serve over standard input and output, until the client leaves."""
    server = MCPServer("maxagent", instructions=_INSTRUCTIONS, version=__version__)
    tools = McpTools(Path(runs), allow_unconfined)
    for tool in (tools.migrate, tools.verify, tools.check, tools.evolve_start, tools.evolve_poll, tools.leaderboard):
        server.add_tool(_with_tool_errors(tool))
    server.run("stdio")
