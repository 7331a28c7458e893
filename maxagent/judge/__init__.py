"""One kernel in, one verdict out: lint, trace, compile, check, score."""

from maxagent.judge.api import check
from maxagent.judge.pipeline import DEFAULT_TIMEOUT, Judge, open_judge
from maxagent.judge.protocol.result import CheckResult

__all__ = ["DEFAULT_TIMEOUT", "CheckResult", "Judge", "check", "open_judge"]
