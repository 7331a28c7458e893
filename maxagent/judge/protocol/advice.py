"""Reading an error: the kernel's lines that it names, and the rule that it breaks, in words that say what to change."""

import re

from maxagent.judge.protocol.diagnosis import KernelDiagnosis

_LINE = re.compile(r'kernel\.py"?(?:, line |:)([1-9]\d*)')
# A name, what the error looks like, and the rule.
_RULES = (
    (
        "bounds",
        r"Out of bound (slice|indexer)",
        "Keep each slice inside its reference: clamp its start, pad the array, or skip the step with pl.when.",
    ),
    (
        "block-alignment",
        r"divisible by 8 and 128|last two dimensions of your block|rank 1 block shapes|does not match Mosaic layout",
        "A block's last two sizes must be multiples of 8 and 128, or span their whole axes. Give a vector two axes.",
    ),
    (
        "slice-alignment",
        r"cannot statically prove that index|must be aligned to tiling|not divisible by the tiling",
        "A slice of the last two axes must start and end on a tile. Declare a computed start with pl.multiple_of.",
    ),
    (
        "strided-slice",
        r"Strided (load|store|slices)|strides to be confined|last dim size is not 128|Stride on last dim",
        "Strides work only on references to 32-bit rows of at most 128 columns, and not along the last axis.",
    ),
    (
        "vmem",
        r"memory space vmem|space=vmem",
        "Blocks are held twice in VMEM, beside scratch and temporaries. Use smaller ones, or raise vmem_limit_bytes.",
    ),
    ("smem", r"memory space smem|space=smem|exceeds available shared memory", "Keep less in SMEM."),
    ("hbm", r"memory space hbm|space=hbm", "The arrays and their temporaries do not fit the chip's memory."),
    (
        "python-control-flow",
        r"TracerBoolConversion|TracerIntegerConversion|ConcretizationTypeError",
        "Python cannot branch or loop on a traced value. Use pl.when, jnp.where or lax.fori_loop.",
    ),
    (
        "dynamic-slice",
        r"static start/stop/step|must be static integers|lowering[^.]*: dynamic_(update_)?slice",
        "Slice the reference and not the value, with a static size: ref[pl.ds(start, size)].",
    ),
    (
        "unsupported-operation",
        r"Unimplemented primitive|Triton-specific|gathers? (is )?supported|Unsupported gather|Only gathers along"
        r"|Shape mismatch in input, indices|contracting dims must be|batch dim supported",
        "Mosaic has no lowering for this operation. Write it with simpler ones, or do it outside the kernel.",
    ),
    (
        "store",
        r"Invalid (shape|dtype) for `(swap|addupdate)`",
        "A stored value must have exactly the reference's shape and dtype. Use .astype(ref.dtype).",
    ),
    ("scalar-store", r"Cannot store scalars to VMEM", "Store a (1, 1) array, or put that output in SMEM."),
    ("captured-array", r"captures constants", "Pass each array that the kernel uses as an operand."),
    (
        "block-spec",
        r"Block shape for|Index map function|Pytree for `(in|out)_specs`",
        "Give each operand one BlockSpec, with a size and a block index for each of its axes.",
    ),
    (
        "dtype",
        r"Bad [lr]hs type|Invalid vector type|Unsupported cast|acc to be 32-bit|Unsigned integer dtype|32-bit element"
        r"|Only float32 is supported|tpu\.iota' op result",
        "Keep arrays in bfloat16, float32, int8 or int32, and do arithmetic, scalars and sums of products in 32 bits.",
    ),
    (
        "layout",
        r"unsupported shape cast|infer-vector-layout|Not implemented",
        "Mosaic cannot lay this out in vector registers. Avoid reshaping or transposing the last two axes.",
    ),
)


def lines_in(text: str) -> list[int]:
    return [int(line) for line in _LINE.findall(text)]


def rule_behind(message: str) -> KernelDiagnosis:
    """`rule` and `advice` for a diagnosis, or nothing if the error is not a known one."""
    matches = (
        KernelDiagnosis({"rule": name, "advice": advice})
        for name, sign, advice in _RULES
        if re.search(sign, message, re.I)
    )
    return next(matches, KernelDiagnosis())


def advice_on(rule: str) -> str:
    return next(advice for name, _, advice in _RULES if name == rule)
