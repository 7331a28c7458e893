"""A memory plan for a terminal."""

from rich import box
from rich.console import RenderableType
from rich.table import Column, Table

from maxagent.leaderboard.terminal import plain
from maxagent.migration import MemoryPlan, mesh_text

_MODE_NAMES = {"inference": "Inference", "lora": "LoRA training", "full": "Full training"}


def render(plan: MemoryPlan) -> list[RenderableType]:
    tokens = f" of {plan.sequence} tokens" if plan.sequence else ""
    heading = (
        f"{plan.model}, {plan.parameter_count:,} parameters in {plan.dtype}, on {plan.slice} with "
        f"{mesh_text(plan.mesh)} and a batch of {plan.batch}{tokens}. On each device:"
    )
    figures = ("parameters", "gradients", "optimiser", "activations (estimate)", "total")
    table = Table(
        "mode", *(Column(name, justify="right") for name in figures), "fits", box=box.SIMPLE_HEAD, pad_edge=False
    )
    for mode, memory in plan.memory.items():
        sizes = memory.parameters, memory.gradients, memory.optimizer, memory.estimated_activations, memory.total
        table.add_row(mode, *map(_size, sizes), "yes" if memory.fits else "no")
    return [plain(heading), table, *(plain(note, "yellow") for note in plan.notes), *_verdict(plan)]


def _verdict(plan: MemoryPlan) -> list[RenderableType]:
    memory = plan.memory[plan.mode]
    needs = f"an estimated {_size(memory.total)} of each device's {plan.device_bytes / 2**30:g} GiB"
    if plan.fits:
        return [plain(f"{_MODE_NAMES[plan.mode]} fits, in {needs}.", "bold")]
    advice = "It would fit with any of these:" if plan.alternatives else "Try shorter inputs, or a larger chip."
    refusal = plain(f"{_MODE_NAMES[plan.mode]} does not fit: it needs {needs}. {advice}", "bold red")
    return [refusal, *(plain(f"  {alternative}") for alternative in plan.alternatives)]


def _size(size: int) -> str:
    unit, scale = next((pair for pair in (("GiB", 2**30), ("MiB", 2**20)) if size >= pair[1]), ("KiB", 2**10))
    return f"{size / scale:,.2f} {unit}"
