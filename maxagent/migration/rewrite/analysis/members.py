"""Which names of methods and attributes belong to tensors and modules, and which to other objects as well."""

import numpy as np

# An in-place method is listed only if it has no plain form.
_TENSOR_METHODS = frozenset(
    """
    abs absolute acos acosh add addbmm addcdiv addcmul addmm addmv addr adjoint all allclose amax amin aminmax angle
    any apply_ arccos arccosh arcsin arcsinh arctan arctan2 arctanh argmax argmin argsort argwhere as_strided
    as_strided_scatter as_subclass asin asinh atan atan2 atanh backward baddbmm bernoulli bfloat16 bincount
    bitwise_and bitwise_left_shift bitwise_not bitwise_or bitwise_right_shift bitwise_xor bmm bool broadcast_to byte
    cauchy_ ccol_indices cdouble ceil cfloat chalf char cholesky cholesky_inverse cholesky_solve chunk clamp
    clamp_max clamp_min clip clone coalesce col_indices conj conj_physical const_data_ptr contiguous copy_ copysign
    corrcoef cos cosh count_nonzero cov cpu cross crow_indices cuda cummax cummin cumprod cumsum data_ptr deg2rad
    dense_dim dequantize det detach diag diag_embed diagflat diagonal diagonal_scatter diff digamma dim dim_order
    dist div divide dot double dsplit eig element_size eq equal erf erfc erfinv exp exp2 expand expand_as expm1
    exponential_ fill_ fill_diagonal_ fix flatten flip fliplr flipud float float_power floor floor_divide fmax fmin
    fmod frac frexp gather gcd ge geometric_ geqrf ger get_device greater greater_equal gt half hardshrink
    hash_tensor heaviside histc histogram hsplit hypot i0 igamma igammac index index_add index_copy index_fill
    index_put index_reduce index_select indices inner int int_repr inverse ipu is_coalesced is_complex is_conj
    is_contiguous is_distributed is_floating_point is_inference is_neg is_nonzero is_pinned is_same_size is_set_to
    is_shared is_signed isclose isfinite isinf isnan isneginf isposinf isreal istft item kron kthvalue lcm ldexp le
    lerp less less_equal lgamma log log10 log1p log2 log_normal_ log_softmax logaddexp logaddexp2 logcumsumexp
    logdet logical_and logical_not logical_or logical_xor logit logsumexp long lstsq lt lu lu_solve map2_ map_
    masked_fill masked_scatter masked_select matmul matrix_exp matrix_power max maximum mean median min minimum mm
    mode module_load moveaxis movedim msort mtia mul multinomial multiply mv mvlgamma nan_to_num nanmean nanmedian
    nanquantile nansum narrow narrow_copy ndimension ne neg negative nelement new new_empty new_empty_strided
    new_full new_ones new_tensor new_zeros nextafter nonzero nonzero_static norm normal_ not_equal numel numpy orgqr
    ormqr outer permute pin_memory pinverse polygamma positive pow prelu prod put q_per_channel_axis
    q_per_channel_scales q_per_channel_zero_points q_scale q_zero_point qr qscheme quantile rad2deg random_ ravel
    reciprocal record_stream register_hook register_post_accumulate_grad_hook reinforce relu remainder renorm repeat
    repeat_interleave requires_grad_ reshape reshape_as resize resize_as resize_as_sparse_ resolve_conj resolve_neg
    retain_grad roll rot90 round row_indices rsqrt scatter scatter_add scatter_reduce select select_scatter set_ sgn
    share_memory_ short sigmoid sign signbit sin sinc sinh size slice_inverse slice_scatter slogdet smm softmax
    solve sort sparse_dim sparse_mask sparse_resize_ sparse_resize_and_clear_ split split_with_sizes sqrt square
    squeeze sspaddmm std stft storage storage_offset storage_type stride sub subtract sum sum_to_size svd swapaxes
    swapdims symeig t take take_along_dim tan tanh tensor_split tile to to_dense to_mkldnn to_padded_tensor
    to_sparse to_sparse_bsc to_sparse_bsr to_sparse_coo to_sparse_csc to_sparse_csr tolist topk trace transpose
    triangular_solve tril triu true_divide trunc type type_as unbind unflatten unfold uniform_ unique
    unique_consecutive unsafe_chunk unsafe_split unsafe_split_with_sizes unsqueeze untyped_storage values var vdot
    view view_as vsplit where xlogy xpu zero_
    """.split()
)
# Whatever has one of these is a tensor: NumPy and the built-in types lack them, and few classes borrow the names.
_TENSOR_ONLY_METHODS = frozenset(
    """
    view view_as unsqueeze contiguous permute numel masked_fill expand expand_as type_as reshape_as detach size dim
    chunk unbind softmax log_softmax topk clamp long bool narrow bmm matmul sigmoid repeat_interleave numpy new_zeros
    new_ones new_full new_tensor new_empty backward pow exp sqrt rsqrt eq t mm tril triu index_select masked_select
    masked_scatter scatter_add unflatten clamp_min clamp_max logsumexp multinomial bernoulli ndimension nelement
    """.split()
)
# Attributes that JAX's arrays lack, and that nothing but a tensor has.
TENSOR_ONLY_ATTRIBUTES = frozenset({"grad", "grad_fn", "is_leaf", "is_cuda", "retains_grad", "mH"})
TENSOR_ATTRIBUTES = TENSOR_ONLY_ATTRIBUTES | {"H", "layout", "names", "output_nr", "is_sparse_csr", "is_xla"}

BUILT_IN_METHODS = frozenset(name for kind in (str, list, dict, set) for name in dir(kind))
NUMPY_METHODS = frozenset(name for name in dir(np.ndarray) if callable(getattr(np.ndarray, name, None)))
# These mean the same for a tensor and for a JAX array: the first set without arguments, and the second with one.
_NEUTRAL_METHODS = (
    frozenset("item tolist ravel flatten squeeze max min sum mean prod any all argmax argmin conj round".split()),
    frozenset("sum mean prod any all argmax argmin dot".split()),
)
# Both tensors and modules have these.
CONVERSIONS = frozenset("to cpu cuda float double half bfloat16 type requires_grad_".split())
# The methods of `nn.Module` that the support library's class lacks. Without a rule, a call is marked.
UNTRANSLATED_MODULE_METHODS = frozenset(
    """
    get_buffer get_parameter set_submodule to_empty register_backward_hook register_full_backward_hook
    register_full_backward_pre_hook register_load_state_dict_pre_hook register_load_state_dict_post_hook
    register_state_dict_pre_hook register_state_dict_post_hook _register_state_dict_hook compile type xpu
    """.split()
)


def is_tensor_method_name(name: str) -> bool:
    """Return whether tensors have a method of this name."""
    return name in _TENSOR_METHODS or name.removesuffix("_") in _TENSOR_METHODS


def is_tensor_only(method: str) -> bool:
    """Return whether calling this method shows that its receiver is a tensor."""
    is_in_place = method.endswith("_") and method not in CONVERSIONS and is_tensor_method_name(method)
    return is_in_place or method in _TENSOR_ONLY_METHODS


def is_neutral(method: str, argument_count: int) -> bool:
    """Return whether a call with this many arguments means the same for a tensor and for a JAX array."""
    if method in ("reshape", "swapaxes"):
        return True
    return argument_count < len(_NEUTRAL_METHODS) and method in _NEUTRAL_METHODS[argument_count]
