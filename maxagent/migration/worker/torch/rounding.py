"""PyTorch as another correct implementation might run it, to show which results rest on a rounding or a tie."""

import functools
import random
from typing import Any

import torch

from maxagent.migration.worker.torch.modes import EagerDispatchMode

_PIECE_SIZE = 2**15
# By item size, an integer dtype to view a float's bits in, and a mask for the lowest of them. A number in which
# these bits are zero is called short here, and is most likely the result of exact arithmetic.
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
# Pointwise operations that never round.
_EXACT = {"clone", "where", "masked_fill", "_to_copy", "copy", "relu", "threshold_backward", "abs", "neg"}
# A rounding of their operand can change their result by a whole step.
_DECISIONS = set(
    """argmax argmin max min topk sort kthvalue median gt ge lt le eq ne sign sgn round floor ceil trunc floor_divide
    remainder fmod bucketize searchsorted""".split()
)
# They return values and indices, and PyTorch leaves open which index a tie gives.
_RANKINGS = {"topk", "sort", "kthvalue", "median", "mode"}
_SMALLEST_MASK = 1000


def _is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point() and value.layout == torch.strided


@functools.cache
def _factors(size: float, sign: int) -> torch.Tensor:
    """A table of factors within `size` of 1. Any stretch of `_PIECE_SIZE` of them serves as a fresh draw."""
    return 1 + sign * torch.empty(2 * _PIECE_SIZE).uniform_(-size, size, generator=torch.Generator().manual_seed(0))


class RoundingNoise(EagerDispatchMode):
    """Moves what each operation rounds by about a rounding, and settles ties that PyTorch leaves open.

    Zeros stay zeros, and sums and products of short numbers stay exact, as they do in any implementation. Two runs
    with one `seed` and opposite `sign`s fall on both sides of every kink. A `bfloat16` run moves only 16-bit values,
    and whatever a decision is taken on.
    """

    took_a_decision = False  # In a `bfloat16` run, something like an argmax or a comparison was taken of floats.
    wrote_a_place_twice = False  # PyTorch then does not say which write the gradient follows.

    def __init__(self, seed: int, sign: int, *, bfloat16: bool = False) -> None:
        super().__init__()
        self._random, self._sign, self._bfloat16 = random.Random(seed), sign, bfloat16

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        args = self._before_decision(func, args, kwargs) if self._bfloat16 else self._moved_operands(name, args)
        result = func(*args, **kwargs)
        name = name.removesuffix("_")  # An operation in place counts as its plain form.
        self.wrote_a_place_twice |= _writes_a_place_twice(name, args)
        if name in _RANKINGS and isinstance(result, tuple):
            return result if kwargs.get("stable") else self._with_other_ties(name, result, args, kwargs)
        main_result = result[0] if isinstance(result, tuple) and result else result
        if not self._is_movable(main_result):
            return result
        is_rounded_pointwise = torch.Tag.pointwise in func.tags and name not in _EXACT
        if name in _MEANS or name in _QUOTIENTS:
            self._move(main_result, even_if_short=True)
        elif name in _SUMS or (is_rounded_pointwise and main_result.dtype != torch.float64):
            self._move(main_result, even_if_short=False)
        return result

    def _moved_operands(self, name: str, args: Any) -> Any:
        """The terms of a sum are moved too, since where they cancel, their roundings far outweigh the result's."""
        if name == "convolution":  # Its input was moved by what made it.
            return [args[0], self._moved(args[1]), *args[2:]]
        if name in _SUMS and name != "convolution_backward":
            return [self._moved(operand) for operand in args]
        if name in _MEANS:
            return [self._moved(args[0], even_if_short=True), *args[1:]]
        return args

    def _is_movable(self, value: Any) -> bool:
        item_sizes = (2,) if self._bfloat16 else (2, 4, 8)
        return _is_float(value) and value.itemsize in item_sizes

    def _moved(self, value: Any, *, even_if_short: bool = False) -> Any:
        if self._is_movable(value):
            value = value.clone()
            self._move(value, even_if_short=even_if_short)
        return value

    def _move(self, tensor: torch.Tensor, *, even_if_short: bool) -> None:
        """Move the tensor in place, piece by piece. That is far quicker than a fresh draw for every element."""
        in_memory_order = tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
        values = in_memory_order.contiguous()
        table = _factors(max(_FLOAT32_NOISE, torch.finfo(tensor.dtype).eps), self._sign)
        bits, low_bits = _LOW_BITS[tensor.itemsize]
        for piece in values.view(-1).split(_PIECE_SIZE):
            factors = table.narrow(0, self._random.randrange(_PIECE_SIZE), len(piece))
            if not even_if_short:
                is_long = (piece.view(bits) & low_bits).bool()
                factors = factors.where(is_long, 1)
            piece.mul_(factors)
        if values is not in_memory_order:
            in_memory_order.copy_(values)

    def _before_decision(self, func: Any, args: Any, kwargs: Any) -> Any:
        """If the operation takes a decision on floats, add to them the noise that earlier layers may have left."""
        if not _is_decision(func, kwargs) or not _is_float(args[0]):
            return args
        operand = args[0]
        if torch.equal(operand, operand.round()):  # It is a mask or a count.
            return args
        self.took_a_decision = True
        values = operand.float().nan_to_num(0, 0, 0)
        ordinary = values[values.abs() < _SMALLEST_MASK]
        rms = ordinary.square().mean().sqrt().nan_to_num(_SMALLEST_MASK).item()
        generator = torch.Generator().manual_seed(self._random.getrandbits(32))
        noise = torch.empty(operand.shape).uniform_(-1, 1, generator=generator) * (self._sign * _DECISION_NOISE * rms)
        return [(operand + noise).to(operand.dtype), *args[1:]]

    def _with_other_ties(self, name: str, result: Any, args: Any, kwargs: Any) -> Any:
        """Among equal values the first index wins if the sign is positive, and otherwise the last."""
        values, indices = result
        operand = args[0]
        if not operand.ndim or not operand.numel():
            return result
        dim_position = 2 if name in ("topk", "kthvalue") else 1
        dim = args[dim_position] if len(args) > dim_position else kwargs.get("dim", -1)
        ordered = operand if self._sign > 0 else operand.flip(dim)
        if name == "topk":
            count, is_descending = args[1], len(args) < 4 or args[3]
            chosen = ordered.sort(stable=True, dim=dim, descending=is_descending).indices.narrow(dim, 0, count)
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


def _is_decision(func: Any, kwargs: Any) -> bool:
    name = func.overloadpacket.__name__
    if name in ("max", "min"):  # Only this overload returns an index. The others are continuous.
        return bool(func._overloadname == "dim")
    truncates = name == "_to_copy" and not kwargs.get("dtype", torch.float32).is_floating_point
    leaves_for_python = name == "_local_scalar_dense"
    return name in _DECISIONS or truncates or leaves_for_python


def _writes_a_place_twice(name: str, args: Any) -> bool:
    """Whether an indexed write of floats, which does not accumulate, has a repeated index."""
    if name in ("index_put", "_index_put_impl"):
        target, indices = args[:2]
        accumulates = len(args) > 3 and args[3]
        if accumulates or not _is_float(target):
            return False
        writes = torch.ops.aten.index_put(torch.zeros(target.shape), indices, torch.ones(()), True)
    elif name == "scatter" and _is_float(args[3]):
        target, dim, indices = args[:3]
        writes = torch.zeros(target.shape).scatter_add(dim, indices, torch.ones(indices.shape))
    elif name in ("index_copy", "put"):
        indices = args[2] if name == "index_copy" else args[1]
        _, writes = indices.unique(return_counts=True)
    else:
        return False
    return bool((writes > 1).any())
