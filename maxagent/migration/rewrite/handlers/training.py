"""The new code for a training step: the function that its forward pass moves into, and what replaces `backward`."""

import re

import libcst as cst

from maxagent.migration.rewrite.analysis.syntax import code_of
from maxagent.migration.rewrite.analysis.training_steps import TrainingStep
from maxagent.migration.rewrite.engine.context import Context

_READS_STREAM = re.compile(r"(?<![.\w])rngs\b(?!=)")


def accumulation(context: Context, call: cst.Call) -> str | None:
    """Return the code that replaces the call, if it is the `loss.backward()` of a training step."""
    step = next((step for step in context.training_steps if step.call is call), None)
    return f"{context.support}.accumulate(grads{step.suffix})" if step else None


def differentiation(
    context: Context, step: TrainingStep, body: list[cst.BaseStatement]
) -> tuple[cst.FunctionDef, cst.SimpleStatementLine]:
    """Return the function that computes the loss, and its call. `body` is the rewritten forward pass.

    For example, `def compute_loss(model, x): ...` and `loss, grads = support.value_and_grad(compute_loss)(model, x)`.
    """
    loss, parameters = context.array(step.loss), list(step.inputs)
    objective = loss
    scaled = cst.ensure_type(step.call.func, cst.Attribute).value
    if isinstance(scaled, cst.Call) and scaled is not step.loss:  # As in `scaler.scale(loss).backward()`.
        objective = f"{context.code(scaled.func)}({loss})"
        parameters += re.findall(r"^\w+", code_of(scaled.func))
    if _READS_STREAM.search("".join(map(code_of, body)) + loss):
        parameters.append("rngs")
    name, arguments = f"compute_loss{step.suffix}", ", ".join(dict.fromkeys(parameters))

    result, options = objective, ""
    target = objective if objective in step.outputs else "_"
    if others := [output for output in step.outputs if output != objective]:
        auxiliary = f"({', '.join(others)})" if len(others) > 1 else others[0]
        result, target, options = f"{result}, {auxiliary}", f"({target}, {auxiliary})", ", has_aux=True"

    blank = cst.EmptyLine(indent=False)
    above = [blank]
    if body:
        if step.forward[0] not in step.repeated:  # The comments above the forward pass now stand above the function.
            above += [line for line in body[0].leading_lines if line.comment]  # type: ignore[attr-defined]
        body = [body[0].with_changes(leading_lines=()), *body[1:]]
    function = cst.ensure_type(cst.parse_statement(f"def {name}({arguments}): pass"), cst.FunctionDef)
    block = cst.IndentedBlock([*body, cst.parse_statement(f"return {result}")])
    call = f"{target}, grads{step.suffix} = {context.support}.value_and_grad({name}{options})({arguments})"
    call_line = cst.ensure_type(cst.parse_statement(call), cst.SimpleStatementLine)
    return function.with_changes(body=block, leading_lines=above), call_line.with_changes(leading_lines=[blank])
