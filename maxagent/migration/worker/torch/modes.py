"""Dispatch modes, which see every operation that a PyTorch model runs."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from maxagent.migration.worker.shared.draws import Distribution, TrialDraws

_WORK_PER_OPERATION = 1000  # In elements.
_LEAST_WORK = 64 * _WORK_PER_OPERATION
_MATRIX_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "convolution"}
_PRODUCTS = {*_MATRIX_PRODUCTS, "_scaled_dot_product_flash_attention_for_cpu"}


class EagerDispatchMode(TorchDispatchMode):
    """A dispatch mode that does not import PyTorch's compiler when it is entered, which would take seconds."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


class SharedDraws(EagerDispatchMode):
    """Replaces PyTorch's draws, dropout's among them, with those that the JAX side gets."""

    def __init__(self, draws: TrialDraws | None = None) -> None:
        super().__init__()
        self.draws = draws or TrialDraws()
        self.drew = False
        self.drew_unshared = False  # JAX will draw other numbers, as for a gamma sample.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__.removesuffix("_like")
        # On a CPU, fused attention is used only where there is no dropout.
        if torch.Tag.nondeterministic_seeded not in func.tags or name.startswith("_scaled_dot_product_flash"):
            return func(*args, **(kwargs or {}))
        if torch.is_inference_mode_enabled():
            with self:  # In inference mode, an operation such as dropout arrives whole, even if it draws nothing.
                if (result := func.decompose(*args, **(kwargs or {}))) is not NotImplemented:
                    return result
        if self.draws.is_initialising(torch.nn.Module):
            return func(*args, **(kwargs or {}))
        self.drew = True
        probabilities = args[0].clone() if name == "bernoulli" else None  # The call may write over them.
        result = func(*args, **(kwargs or {}))

        def draw(distribution: Distribution) -> torch.Tensor:
            return torch.from_numpy(self.draws.draw(distribution, result.shape))

        def argument(index: int, default: Any) -> Any:
            return args[index] if len(args) > index else default

        def integers() -> torch.Tensor:
            *_, low, high = 0, *(bound for bound in args if isinstance(bound, int))
            return low + (draw("uniform") * (high - low)).long()

        replacements: dict[str, Callable[[], torch.Tensor]] = {
            "randn": lambda: draw("normal"),
            "rand": lambda: draw("uniform"),
            "randperm": lambda: draw("uniform").argsort(stable=True),
            "randint": integers,
            "normal": lambda: args[0] + argument(1, 1) * draw("normal"),
            "normal_": lambda: argument(1, 0) + argument(2, 1) * draw("normal"),
            "uniform_": lambda: argument(1, 0) + (argument(2, 1) - argument(1, 0)) * draw("uniform"),
            "exponential_": lambda: draw("exponential") / argument(1, 1),
            "bernoulli": lambda: draw("uniform") < argument(1, probabilities),
            "bernoulli_": lambda: draw("uniform") < argument(1, 0.5),
            "multinomial": lambda: self._categories(*args).reshape(result.shape),
        }
        if name in replacements:
            return result.copy_(replacements[name]())
        self.drew_unshared = True
        return result

    def _categories(self, weights: torch.Tensor, count: int, replacement: bool = False) -> torch.Tensor:
        rows = weights.reshape(-1, weights.shape[-1]).float()
        if count > 1 and not replacement:
            return (rows / torch.from_numpy(self.draws.draw("exponential", rows.shape))).topk(count).indices
        self.draws.note_weights(rows.detach().numpy())
        return (rows / torch.from_numpy(self.draws.draw("exponential", (count, *rows.shape)))).argmax(-1).T


class CoarsestProduct(EagerDispatchMode):
    """Finds the epsilon of the narrowest dtype that matrices are multiplied in, which autocast may have chosen."""

    epsilon = 0.0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.overloadpacket.__name__ in _PRODUCTS and args[0].is_floating_point():
            self.epsilon = max(self.epsilon, torch.finfo(args[0].dtype).eps)
        return func(*args, **(kwargs or {}))


class QuickProducts(EagerDispatchMode):
    """Sums bfloat16 products in float32, as PyTorch's kernels do. On a CPU that lacks them, that is far quicker."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        dtypes = {operand.dtype for operand in args if isinstance(operand, torch.Tensor)}
        is_bfloat16_product = func.overloadpacket.__name__ in _MATRIX_PRODUCTS and dtypes == {torch.bfloat16}
        if not is_bfloat16_product or "out" in kwargs:
            return func(*args, **kwargs)
        operands = (operand.float() if isinstance(operand, torch.Tensor) else operand for operand in args)
        return func(*operands, **kwargs).bfloat16()


class WorkCounter(EagerDispatchMode):
    """Counts operations and the elements that they make, and raises once that `work` passes `limit`."""

    def __init__(self, limit: float = math.inf) -> None:
        super().__init__()
        self.work, self._limit = _LEAST_WORK, limit

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        elements = result.numel() if isinstance(result, torch.Tensor) else 0
        self.work += _WORK_PER_OPERATION + elements
        if self.work > self._limit:
            raise ValueError("these inputs take far more work than the example's")
        return result
