"""The verdict on a kernel that breaks a rule."""

from typing import Any

from maxagent.judge.protocol.advice import advice_on
from maxagent.judge.protocol.diagnosis import RuleName
from maxagent.judge.protocol.result import Rejected


def refusal(rule: RuleName, line: int, problem: str, fix: str, **facts: Any) -> Rejected:
    """The rejection to raise. `rule` is one of those that `advice.py` names, and `line` is 0 if it is unknown."""
    place = f" (kernel.py, line {line})" if line else ""
    diagnosis = {"stage": "rules", "line": line or None, "rule": rule, "advice": advice_on(rule), **facts}
    return Rejected("invalid", f"{problem}{place}; {fix}", **diagnosis)
