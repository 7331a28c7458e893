"""Every call that `maxagent maxtext` makes into a confined child."""

from maxagent import sandbox
from maxagent.maxtext.protocol import CheckRequest, Conversion, ConvertRequest, ExamineRequest, LogitCheck, Refusal


@sandbox.entry()
def convert(request: ConvertRequest) -> Conversion | Refusal:
    """Load a model of transformers, and if it fits, write its checkpoint for MaxText and its logits."""
    from maxagent.maxtext.worker import conversion

    return conversion.convert(request)


@sandbox.entry()
def examine(request: ExamineRequest) -> Conversion | Refusal:
    """Say which parts do not fit of a model that has no configuration of transformers."""
    from maxagent.maxtext.worker import models

    return models.examine(request)


@sandbox.entry()
def check_logits(request: CheckRequest) -> LogitCheck | Refusal:
    """Run MaxText. Its process inherits the child's confinement, and so has no network."""
    from maxagent.maxtext.worker import maxtext_process

    return maxtext_process.check_logits(request)
