"""Reading an error of JAX or of a compiler: the kernel's lines that it names, and the rule that it breaks.

Those libraries say what is wrong only in words, and this is the one place where a rule is told from their words.
"""

import re
from typing import NamedTuple

from maxagent.judge.protocol.diagnosis import KernelDiagnosis, RuleName
from maxagent.judge.protocol.files import is_kernel_file

_LINE = re.compile(r'([^\s"(]*kernel\.py)"?(?:, line |:)([1-9]\d*)')


class _Rule(NamedTuple):
    """A rule's name, a pattern that matches the errors for breaking it, and what to change."""

    name: RuleName
    pattern: str
    advice: str


# The first that matches an error counts.
_RULES = (
    _Rule(
        "bounds",
        r"Out of bound (slice|indexer)",
        "Keep each slice inside its reference: clamp its start, pad the array, or skip the step with pl.when.",
    ),
    _Rule(
        "block-alignment",
        r"divisible by 8 and 128|last two dimensions of your block|rank 1 block shapes|does not match Mosaic layout",
        "A block's last two sizes must be multiples of 8 and 128, or span their whole axes. Give a vector two axes.",
    ),
    _Rule(
        "slice-alignment",
        r"cannot statically prove that index|must be aligned to tiling|not divisible by the tiling",
        "A slice of the last two axes must start and end on a tile. Declare a computed start with pl.multiple_of.",
    ),
    _Rule(
        "strided-slice",
        r"Strided (load|store|slices)|strides to be confined|last dim size is not 128|Stride on last dim",
        "Strides work only on references to 32-bit rows of at most 128 columns, and not along the last axis.",
    ),
    _Rule(
        "vmem",
        r"memory space vmem|space=vmem",
        "Blocks are held twice in VMEM, beside scratch and temporaries. Use smaller ones, or raise vmem_limit_bytes.",
    ),
    _Rule("smem", r"memory space smem|space=smem|exceeds available shared memory", "Keep less in SMEM."),
    _Rule("hbm", r"memory space hbm|space=hbm", "The arrays and their temporaries do not fit the chip's memory."),
    _Rule(
        "python-control-flow",
        r"TracerBoolConversion|TracerIntegerConversion|ConcretizationTypeError",
        "Python cannot branch or loop on a traced value. Use pl.when, jnp.where or lax.fori_loop.",
    ),
    _Rule(
        "dynamic-slice",
        r"static start/stop/step|must be static integers|lowering[^.]*: dynamic_(update_)?slice",
        "Slice the reference and not the value, with a static size: ref[pl.ds(start, size)].",
    ),
    _Rule(
        "unsupported-operation",
        r"Unimplemented primitive|Triton-specific|gathers? (is )?supported|Unsupported gather|Only gathers along"
        r"|Shape mismatch in input, indices|contracting dims must be|batch dim supported",
        "Mosaic has no lowering for this operation. Write it with simpler ones, or do it outside the kernel.",
    ),
    _Rule(
        "store",
        r"Invalid (shape|dtype) for `(swap|addupdate)`",
        "A stored value must have exactly the reference's shape and dtype. Use .astype(ref.dtype).",
    ),
    _Rule("scalar-store", r"Cannot store scalars to VMEM", "Store a (1, 1) array, or put that output in SMEM."),
    _Rule("captured-array", r"captures constants", "Pass each array that the kernel uses as an operand."),
    _Rule(
        "block-spec",
        r"Block shape for|Index map function|Pytree for `(in|out)_specs`",
        "Give each operand one BlockSpec, with a size and a block index for each of its axes.",
    ),
    _Rule(
        "dtype",
        r"Bad [lr]hs type|Invalid vector type|Unsupported cast|acc to be 32-bit|Unsigned integer dtype|32-bit element"
        r"|Only float32 is supported|tpu\.iota' op result",
        "Keep arrays in bfloat16, float32, int8 or int32, and do arithmetic, scalars and sums of products in 32 bits.",
    ),
    _Rule(
        "layout",
        r"unsupported shape cast|infer-vector-layout|Not implemented",
        "Mosaic cannot lay this out in vector registers. Avoid reshaping or transposing the last two axes.",
    ),
)


def lines_in(text: str) -> list[int]:
    """The numbers of the kernel file's lines that a traceback or a message names, in its order."""
    return [int(line) for path, line in _LINE.findall(text) if is_kernel_file(path)]


def rule_behind(message: str) -> KernelDiagnosis:
    """The `rule` and the `advice` for a library's error, or nothing if the error is not a known one."""
    for rule in _RULES:
        if re.search(rule.pattern, message, re.IGNORECASE):
            return {"rule": rule.name, "advice": rule.advice}
    return {}


def advice_on(rule_name: RuleName) -> str:
    """What to change in a kernel that breaks the rule of this name."""
    return next(rule.advice for rule in _RULES if rule.name == rule_name)
