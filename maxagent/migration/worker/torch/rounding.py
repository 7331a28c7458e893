"""PyTorch as another correct implementation might run it, to show which results rest on a rounding or a tie."""

import functools
import random
from typing import Any

import torch

from maxagent.migration.worker.torch.modes import Mode

_PIECE = 2**15
# By item size. A number in which these bits are zero is short, and most likely the result of exact arithmetic.
_LOW_BITS = {2: (torch.int16, 2**4 - 1), 4: (torch.int32, 2**12 - 1), 8: (torch.int64, 2**41 - 1)}
_FLOAT32_NOISE = 2.0**-21
_DECISION_NOISE = 2.0**-5  # Of an operand's RMS: what several layers in bfloat16 add up to.

# Their order of summation is free, and terms may cancel.
_SUMS = set(
    """mm addmm bmm baddbmm addbmm mv addmv dot _trilinear convolution convolution_backward sum cumsum
    mkldnn_rnn_layer""".split()
)
# They divide a sum, and so round even where the operand is a small integer.
_MEANS = set(
    """mean var std var_mean std_mean native_layer_norm native_group_norm native_batch_norm _native_batch_norm_legit
    _native_batch_norm_legit_no_training avg_pool2d avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d
    upsample_linear1d upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d _upsample_bilinear2d_aa
    _upsample_bicubic2d_aa grid_sampler_2d grid_sampler_3d _fft_r2c""".split()
)
# XLA may multiply by a reciprocal.
_QUOTIENTS = set(
    """div reciprocal rsqrt _softmax _safe_softmax _log_softmax _scaled_dot_product_flash_attention_for_cpu
    linalg_vector_norm _cdist_forward linspace affine_grid_generator""".split()
)
_EXACT = {"clone", "where", "masked_fill", "_to_copy", "copy", "relu", "threshold_backward", "abs", "neg"}
_DECISIONS = set(
    """argmax argmin max min topk sort kthvalue median gt ge lt le eq ne sign sgn round floor ceil trunc floor_divide
    remainder fmod bucketize searchsorted""".split()
)


def _is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point() and value.layout == torch.strided


@functools.cache
def _factors(size: float, sign: int) -> torch.Tensor:
    return 1 + sign * torch.empty(2 * _PIECE).uniform_(-size, size, generator=torch.Generator().manual_seed(0))


class Rounding(Mode):
    """Moves what each operation rounds by about a rounding, and settles ties that PyTorch leaves open.

    Zeros stay zeros, and sums and products of short numbers stay exact, as they do in any implementation. Two runs
    with one `seed` and opposite `sign`s fall on both sides of every kink. A `bfloat16` run moves only 16-bit values,
    and whatever a decision is taken on.
    """

    decided = False  # In a `bfloat16` run: something like an argmax or a comparison was taken of floats.
    overwrote = False  # One place was written twice, and PyTorch does not say which write the gradient follows.

    def __init__(self, seed: int, sign: int, *, bfloat16: bool = False) -> None:
        super().__init__()
        self._random, self._sign, self._bfloat16 = random.Random(seed), sign, bfloat16

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        if self._bfloat16:
            args = self._before_decision(func, name, args, kwargs)
        elif name == "convolution":  # Its input was moved by what made it.
            args = [args[0], self._moved(args[1]), *args[2:]]
        elif name in _SUMS and name != "convolution_backward":
            args = [self._moved(operand) for operand in args]
        elif name in _MEANS:
            args = [self._moved(args[0], even_if_short=True), *args[1:]]
        result = func(*args, **kwargs)
        name = name.removesuffix("_")
        self.overwrote |= _writes_a_place_twice(name, args)
        if name in ("topk", "sort", "kthvalue", "median", "mode") and isinstance(result, tuple):
            return result if kwargs.get("stable") else self._with_other_ties(name, result, args, kwargs)
        first = result[0] if isinstance(result, tuple) and result else result
        always = name in _MEANS or name in _QUOTIENTS
        is_pointwise = torch.Tag.pointwise in func.tags and name not in _EXACT
        if self._is_movable(first) and (always or name in _SUMS or (is_pointwise and first.dtype != torch.float64)):
            self._move(first, even_if_short=always)
        return result

    def _is_movable(self, value: Any) -> bool:
        return _is_float(value) and value.itemsize in ((2,) if self._bfloat16 else (2, 4, 8))

    def _moved(self, value: Any, *, even_if_short: bool = False) -> Any:
        if self._is_movable(value):
            value = value.clone()
            self._move(value, even_if_short=even_if_short)
        return value

    def _move(self, tensor: torch.Tensor, *, even_if_short: bool) -> None:
        """In place and piece by piece, which takes a fraction of the time that drawing for every element would."""
        in_memory_order = tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
        values = in_memory_order.contiguous()
        table = _factors(max(_FLOAT32_NOISE, torch.finfo(tensor.dtype).eps), self._sign)
        bits, low_bits = _LOW_BITS[tensor.itemsize]
        for piece in values.view(-1).split(_PIECE):
            factors = table.narrow(0, self._random.randrange(_PIECE), len(piece))
            piece.mul_(factors if even_if_short else factors.where((piece.view(bits) & low_bits).bool(), 1))
        if values is not in_memory_order:
            in_memory_order.copy_(values)

    def _before_decision(self, func: Any, name: str, args: Any, kwargs: Any) -> Any:
        truncates = name == "_to_copy" and not kwargs.get("dtype", torch.float32).is_floating_point
        branches = name == "_local_scalar_dense"
        if not (name in _DECISIONS or truncates or branches) or not _is_float(operand := args[0]):
            return args
        is_smooth = name in ("max", "min") and func._overloadname != "dim"
        if is_smooth or torch.equal(operand, operand.round()):  # The latter is a mask or a count.
            return args
        self.decided = True
        values = operand.float().nan_to_num(0, 0, 0)
        size = values[values.abs() < 1000].square().mean().sqrt().nan_to_num(1000).item()
        generator = torch.Generator().manual_seed(self._random.getrandbits(32))
        noise = torch.empty(operand.shape).uniform_(-1, 1, generator=generator) * (self._sign * _DECISION_NOISE * size)
        return [(operand + noise).to(operand.dtype), *args[1:]]

    def _with_other_ties(self, name: str, result: Any, args: Any, kwargs: Any) -> Any:
        """Among equal values the first index wins in one run, and the last in its twin."""
        values, indices = result
        operand, position = args[0], 2 if name in ("topk", "kthvalue") else 1
        if not operand.ndim or not operand.numel():
            return result
        dim = args[position] if len(args) > position else kwargs.get("dim", -1)
        ordered = operand if self._sign > 0 else operand.flip(dim)
        if name == "topk":
            is_descending = len(args) < 4 or args[3]
            chosen = ordered.sort(stable=True, dim=dim, descending=is_descending).indices.narrow(dim, 0, args[1])
        elif name == "sort":
            is_descending = args[2] if len(args) > 2 else kwargs.get("descending", False)
            chosen = ordered.sort(stable=True, dim=dim, descending=is_descending).indices
        else:
            picked = values if values.ndim == operand.ndim else values.unsqueeze(dim)
            chosen = (ordered == picked).byte().argmax(dim).reshape(indices.shape)
        indices.copy_(chosen if self._sign > 0 else operand.shape[dim] - 1 - chosen)
        if name in ("topk", "sort"):
            values.copy_(operand.gather(dim, indices))
        return result


def _writes_a_place_twice(name: str, args: Any) -> bool:
    if name in ("index_put", "_index_put_impl") and not (len(args) > 3 and args[3]) and _is_float(args[0]):
        counts = torch.ops.aten.index_put(torch.zeros(args[0].shape), args[1], torch.ones(()), True)
    elif name == "scatter" and _is_float(args[3]):
        counts = torch.zeros(args[0].shape).scatter_add(args[1], args[2], torch.ones(args[2].shape))
    elif name in ("index_copy", "put"):
        counts = args[2 if name == "index_copy" else 1].unique(return_counts=True)[1]
    else:
        return False
    return bool((counts > 1).any())
