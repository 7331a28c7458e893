"""Dispatch modes, which see every operation that a PyTorch model runs."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from maxagent.migration.worker.shared import recording

_WORK_PER_OPERATION = 1000  # In elements.
_MATRIX_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "convolution"}
_PRODUCTS = {*_MATRIX_PRODUCTS, "_scaled_dot_product_flash_attention_for_cpu"}


class Mode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Or entering the mode imports the compiler, which takes seconds.


class SharedNoise(Mode):
    """Replaces PyTorch's draws, dropout's among them, with those that the JAX side gets."""

    drew = False
    drew_alone = False  # JAX will draw other numbers, as for a categorical sample.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__.removesuffix("_like")
        # On a CPU, fused attention is used only where there is no dropout.
        if torch.Tag.nondeterministic_seeded not in func.tags or name.startswith("_scaled_dot_product_flash"):
            return func(*args, **(kwargs or {}))
        self.drew = True
        chance = args[0].clone() if name == "bernoulli" else None
        result = func(*args, **(kwargs or {}))

        def draw(kind: str) -> torch.Tensor:
            return torch.from_numpy(recording.noise(kind, result.shape))

        def argument(index: int, default: Any) -> Any:
            return args[index] if len(args) > index else default

        bounds = [0, *(bound for bound in args if isinstance(bound, int))]
        replacements: dict[str, Callable[[], torch.Tensor]] = {
            "randn": lambda: draw("normal"),
            "rand": lambda: draw("uniform"),
            "randperm": lambda: draw("uniform").argsort(stable=True),
            "randint": lambda: bounds[-2] + (draw("uniform") * (bounds[-1] - bounds[-2])).long(),
            "normal": lambda: args[0] + argument(1, 1) * draw("normal"),
            "normal_": lambda: argument(1, 0) + argument(2, 1) * draw("normal"),
            "uniform_": lambda: argument(1, 0) + (argument(2, 1) - argument(1, 0)) * draw("uniform"),
            "exponential_": lambda: draw("exponential") / argument(1, 1),
            "bernoulli": lambda: draw("uniform") < argument(1, chance),
            "bernoulli_": lambda: draw("uniform") < argument(1, 0.5),
        }
        self.drew_alone |= name not in replacements
        return result.copy_(replacements[name]()) if name in replacements else result


class CoarsestProduct(Mode):
    """Finds the epsilon of the narrowest dtype that matrices are multiplied in, which autocast may have chosen."""

    epsilon = 0.0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.overloadpacket.__name__ in _PRODUCTS and args[0].is_floating_point():
            self.epsilon = max(self.epsilon, torch.finfo(args[0].dtype).eps)
        return func(*args, **(kwargs or {}))


class QuickProducts(Mode):
    """Sums bfloat16 products in float32, as its kernels do. On a CPU that lacks them, that is far quicker."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        dtypes = {operand.dtype for operand in args if isinstance(operand, torch.Tensor)}
        if (
            func.overloadpacket.__name__ not in _MATRIX_PRODUCTS
            or dtypes != {torch.bfloat16}
            or "out" in (kwargs or {})
        ):
            return func(*args, **(kwargs or {}))
        operands = (operand.float() if isinstance(operand, torch.Tensor) else operand for operand in args)
        return func(*operands, **(kwargs or {})).bfloat16()


class Workload(Mode):
    """Counts operations and the elements that they make, and raises once there are more than `most`."""

    def __init__(self, most: float = math.inf) -> None:
        super().__init__()
        self.done, self._most = _WORK_PER_OPERATION * 64, most

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.done += _WORK_PER_OPERATION + (result.numel() if isinstance(result, torch.Tensor) else 0)
        if self.done > self._most:
            raise ValueError("these inputs take far more work than the example's")
        return result
