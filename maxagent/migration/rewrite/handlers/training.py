"""Training: the rows for optimisers, loaders and processes, and the function that a forward pass moves into."""

import re
from collections.abc import Callable, Sequence

import libcst as cst

from maxagent.migration.protocol import observation as tag
from maxagent.migration.rewrite.analysis.steps import Step
from maxagent.migration.rewrite.engine.context import Context, code_of
from maxagent.migration.rewrite.tables.rule import Row, Rule, Same

_OPTIMISERS = "SGD Adam AdamW RMSprop Adadelta".split()
_SCHEDULERS = (
    "LRScheduler LambdaLR StepLR MultiStepLR ExponentialLR LinearLR ConstantLR CosineAnnealingLR "
    "CosineAnnealingWarmRestarts OneCycleLR SequentialLR ReduceLROnPlateau"
).split()

TRAINING: list[Row] = [
    *(Same(f"torch.optim.{name}", name, returns=tag.OTHER) for name in _OPTIMISERS),
    *(Same(f"torch.optim.lr_scheduler.{name}", name, returns=tag.OTHER) for name in _SCHEDULERS),
    Same("torch.optim.lr_scheduler._LRScheduler", "LRScheduler", returns=tag.OTHER),
    Same("nn.utils.clip_grad_norm_ nn.utils.clip_grad_norm", "clip_grad_norm", returns=tag.OTHER),
    Same("nn.utils.clip_grad_value_", "clip_grad_value", returns=tag.OTHER),
    Rule("Module.zero_grad", "input, set_to_none=...", "support.zero_grad(input, set_to_none)", returns=tag.NONE),
    Rule("torch.serialization.safe_globals", "safe_globals", "contextlib.nullcontext()", returns=tag.OTHER),
    Same("torch.save", "save", returns=tag.NONE),
    Same("torch.load", "load", returns=tag.OTHER),
    *(
        Same(f"torch.utils.data.{name}", name, returns=tag.OTHER)
        for name in ("DataLoader", "TensorDataset", "random_split")
    ),
    *(Same(f"torchvision.utils.{name}", name, returns=tag.OTHER) for name in ("save_image", "make_grid")),
    Rule("torch.accelerator.is_available", "", "jax.default_backend() != 'cpu'", returns=tag.INT),
    Rule("torch.accelerator.current_accelerator", "check_available=False", "jax.devices()[0]", returns=tag.DEVICE),
    Rule("torch.cuda.is_bf16_supported", "including_emulation=True", "True", returns=tag.INT),
    Rule("torch.set_float32_matmul_precision torch.autograd.set_detect_anomaly", "mode", "None", returns=tag.NONE),
    # One process drives all devices, so it is the only rank. Collectives have no rule, and are reported.
    Rule(
        "torch.distributed.init_process_group torch.distributed.destroy_process_group torch.distributed.barrier",
        "backend=None, init_method=None, timeout=None, world_size=None, rank=None, device_id=None, device_ids=None",
        "None",
        returns=tag.NONE,
    ),
    Rule("torch.distributed.get_rank", "", "0", returns=tag.INT),
    Rule("torch.distributed.get_world_size", "", "1", returns=tag.INT),
    Rule(
        "torch.utils.data.DistributedSampler",
        "dataset, num_replicas=None, rank=None, shuffle=..., seed=..., drop_last=...",
        "support.torch_data.DistributedSampler(dataset, 1, 0, shuffle=shuffle, seed=seed, drop_last=drop_last)",
        returns=tag.OTHER,
    ),
]
TRAINING_VALUES = {
    "torch.optim.Optimizer": "support.Optimizer",
    "torch.utils.data.Dataset": "object",
    "nn.NonDynamicallyQuantizableLinear": "support.Linear",
}


def left_on_pytorch(name: str) -> str | None:
    """How migrated code reaches a dataset, a sampler or a transform."""
    if name.startswith(("torchvision.datasets", "torchvision.transforms")):
        return name
    return name.replace("torch.utils.data", "torch_data") if name.startswith("torch.utils.data.") else None


def accumulation(context: Context, call: cst.Call) -> str | None:
    """What replaces `loss.backward()`."""
    step = next((one for one in context.steps if one.call is call), None)
    return f"{context.support}.accumulate(grads{step.suffix})" if step else None


def differentiation(
    context: Context, step: Step, rewrite: Callable[[Sequence[cst.BaseStatement]], list[cst.BaseStatement]]
) -> list[cst.BaseStatement]:
    """The function of the loss, and its call."""
    for caveat in step.caveats:
        context.note_gap(step.call, caveat)
    body, loss = rewrite(step.forward), context.array(step.loss)
    draws = re.search(r"(?<![.\w])rngs\b(?!=)", "".join(map(code_of, body)) + loss)
    scaled = cst.ensure_type(step.call.func, cst.Attribute).value
    objective, scalers = loss, []
    if isinstance(scaled, cst.Call) and scaled is not step.loss:  # As in `scaler.scale(loss).backward()`.
        objective, scalers = f"{context.code(scaled.func)}({loss})", re.findall(r"^\w+", code_of(scaled.func))
    arguments = ", ".join(dict.fromkeys([*step.inputs, *scalers, *(["rngs"] if draws else [])]))
    name, others = f"compute_loss{step.suffix}", [output for output in step.outputs if output != objective]
    extras = f"({', '.join(others)})" if len(others) > 1 else "".join(others)
    target = objective if objective in step.outputs else "_"
    target = f"({target}, {extras})" if others else target
    returned = cst.parse_statement(f"return {objective}, {extras}" if others else f"return {objective}")
    function = cst.ensure_type(cst.parse_statement(f"def {name}({arguments}): pass"), cst.FunctionDef)
    above = [cst.EmptyLine(indent=False)]
    if body:
        above += [one for one in body[0].leading_lines if one.comment and step.forward[0] not in step.repeated]  # type: ignore[attr-defined]
        body[0] = body[0].with_changes(leading_lines=())
    call = f"{context.support}.value_and_grad({name}{', has_aux=True' * bool(others)})({arguments})"
    return [
        function.with_changes(body=cst.IndentedBlock([*body, returned]), leading_lines=above),
        cst.parse_statement(f"{target}, grads{step.suffix} = {call}").with_changes(
            leading_lines=[cst.EmptyLine(indent=False)]
        ),
    ]
