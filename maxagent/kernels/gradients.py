"""`--grad`: a workload and its kernels are judged on their outputs and their gradients together.

Text is appended to both files, so that their line numbers stay and the judge needs to know nothing of it.
"""

from pathlib import Path

_REPLACE_WORKLOAD = "_forward, workload = workload, _with_gradients(workload)\n"
_REPLACE_INPUTS = "create_inputs = _with_cotangents(create_inputs, _forward)\n"
# Each product in the forward pass is two more in the backward one.
_REPLACE_FLOPS = (
    'if "get_flops" in globals():\n    _forward_flops, get_flops = get_flops, lambda: 3 * _forward_flops()\n'
)


def kernel_with_gradients(source: str) -> str:
    """Return a file whose `workload` also returns gradients. The old function is then called `_forward`."""
    return source + _emitted_function("with_gradients.py") + _REPLACE_WORKLOAD


def workload_with_gradients(source: str) -> str:
    """Do the same to a workload. Its inputs then end with a cotangent for each float output, and their count."""
    return kernel_with_gradients(source) + _emitted_function("with_cotangents.py") + _REPLACE_INPUTS + _REPLACE_FLOPS


def _emitted_function(file_name: str) -> str:
    text = (Path(__file__).with_name("emitted") / file_name).read_text(encoding="utf-8")
    return "\n\n" + text[text.index("\ndef ") :] + "\n\n"
