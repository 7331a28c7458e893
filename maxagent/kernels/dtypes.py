"""The dtypes that a workload's inputs can be asked for in, and how people write them."""

from maxagent.errors import InputError

_OTHER_SPELLINGS = {
    "bfloat16": ("bf16",),
    "float16": ("fp16", "f16", "half"),
    "float32": ("fp32", "f32", "float", "single"),
}


def usual_dtype(spelling: str | None) -> str | None:
    """Return JAX's name for a dtype such as `bf16`, `FP32` or `torch.half`."""
    if spelling is None:
        return None
    word = spelling.strip().lower().rpartition(".")[2]
    for name, others in _OTHER_SPELLINGS.items():
        if word == name or word in others:
            return name
    raise InputError(f"There is no dtype {spelling!r}. Give --dtype one of {', '.join(_OTHER_SPELLINGS)}.")
