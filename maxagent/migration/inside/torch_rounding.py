"""PyTorch as another correct implementation might run it, to show which results rest on a rounding or a tie."""

from typing import Any

import torch

from maxagent.migration.inside.torch_modes import Mode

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
_COPIES = {"clone", "where", "masked_fill", "_to_copy", "copy"}
_DECISIONS = set(
    """argmax argmin max min topk sort kthvalue median gt ge lt le eq ne sign sgn round floor ceil trunc floor_divide
    remainder fmod bucketize searchsorted max_pool2d_with_indices""".split()
)


def _is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point() and value.layout == torch.strided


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
        self._generator, self._sign, self._bfloat16 = torch.Generator().manual_seed(seed), sign, bfloat16

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        if self._bfloat16:
            args = self._before_decision(func, name, args, kwargs)
        elif name in _SUMS:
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
        is_pointwise = torch.Tag.pointwise in func.tags and name not in _COPIES
        if _is_float(first) and (always or name in _SUMS or (is_pointwise and first.dtype != torch.float64)):
            first.copy_(self._moved(first, even_if_short=always))
        return result

    def _noise(self, tensor: torch.Tensor, size: float) -> torch.Tensor:
        return torch.empty(tensor.shape).uniform_(-size, size, generator=self._generator).mul_(self._sign)

    def _moved(self, value: Any, *, even_if_short: bool = False) -> Any:
        if not _is_float(value) or value.itemsize == 1 or (self._bfloat16 and value.itemsize > 2):
            return value
        noise = self._noise(value, max(_FLOAT32_NOISE, torch.finfo(value.dtype).eps))
        if not even_if_short:
            bits, low_bits = {2: (torch.int16, 2**4), 4: (torch.int32, 2**12), 8: (torch.int64, 2**41)}[value.itemsize]
            noise *= (value.view(bits) & (low_bits - 1)).bool()
        return torch.mul(value, noise.add_(1), out=torch.empty_like(value))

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
        return [(operand + self._noise(operand, _DECISION_NOISE * size)).to(operand.dtype), *args[1:]]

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
