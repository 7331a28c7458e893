"""The command `maxagent mcp`."""

import maxagent
from maxagent.cli import options


def mcp(allow_unconfined: options.AllowUnconfined = False, runs: options.Runs = options.DEFAULT_RUNS) -> None:
    """Serve migrate, check, evolve and the leaderboard to a coding agent, over standard input and output."""
    maxagent.serve_mcp(runs=runs, allow_unconfined=allow_unconfined)
