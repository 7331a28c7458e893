"""What an agent may take from a call to a model."""

from maxagent.judge import lint
from maxagent.judge.protocol.result import Rejected
from maxagent.kernels.imports.record import imports_of, with_record, without_record
from maxagent.replies import BadAnswer, source_in
from maxagent.runs import Call


def usable_text(call: Call) -> str:
    """The call's reply. Raises `BadAnswer` if it was cut off, blocked or empty."""
    if call.flaw:
        raise BadAnswer(call.flaw)
    return call.text


def kernel_in(reply: str, parent: str | None = None) -> str:
    """The reply's kernel. Raises `BadAnswer` unless that differs from `parent` and is worth judging."""
    shown = parent and without_record(parent)
    source = source_in(reply, shown)
    if shown is not None and source.strip() == shown.strip():
        raise BadAnswer("it changes nothing")
    source = with_record(source, imports_of(parent or ""))  # It may import what its parent does.
    try:
        lint(source)
    except Rejected as rejection:
        raise BadAnswer(f"the resulting file is unusable: {rejection.reason}") from None
    return source
