"""One kernel in, one verdict out: lint, trace, compile, check, score."""

from maxagent.judge.job import check
from maxagent.judge.judge import DEFAULT_TIMEOUT, Judge, open_judge
from maxagent.judge.result import CheckResult

__all__ = ["DEFAULT_TIMEOUT", "CheckResult", "Judge", "check", "open_judge"]
