"""What a script with FSDP or tensor parallelism asks of its other ranks, of which one JAX process has none."""

import libcst as cst

from maxagent.migration.protocol.parallelism import COLLECTIVES, RANK_VARIABLES
from maxagent.migration.rewrite.analysis.syntax import code_of, has_keyword
from maxagent.migration.rewrite.engine.context import Context


def rank_variable(context: Context, node: cst.Subscript) -> str | None:
    """Return `os.environ["RANK"]` with a default, since the script no longer starts under torchrun."""
    match node.slice:
        case [cst.SubscriptElement(slice=cst.Index(value=cst.SimpleString(evaluated_value=str(name)) as key))]:
            is_read = name in RANK_VARIABLES and not isinstance(context.parent(node), cst.AssignTarget | cst.Del)
            if (
                is_read
                and context.project.shards
                and context.project.referent(context.file, node.value) == "os.environ"
            ):
                return f'{code_of(node.value)}.get({code_of(key)}, "{RANK_VARIABLES[name]}")'
    return None


def collective(context: Context, call: cst.Call, name: str) -> str | None:
    """Return the code for a reduction or a broadcast. Its tensor is already that of the whole batch."""
    is_collective = name.removeprefix("torch.distributed.") in COLLECTIVES
    return "None" if is_collective and context.project.shards and not has_keyword(call, "async_op") else None
