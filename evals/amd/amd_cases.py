"""How to call each of AMD's kernels, and what it should return. A ROCm/FlyDSL checkout must be on `sys.path`.

A case gives its inputs, a `workload` in maxagent's convention, and the expected outputs.
"""

import itertools
from unittest import mock

import flydsl.compiler as flyc
import flydsl.expr as fx
import torch
import torch.nn.functional as F

ROWS, COLUMNS = 6, 4096
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
CASES = {}


def case(architecture):
    def register(function):
        CASES[function.__name__] = architecture, function
        return function

    return register


def normal(*shape, dtype=torch.bfloat16):
    return torch.randn(*shape).to(dtype)


def pointer(tensor, element=fx.Uint8):
    return flyc.from_c_void_p(element, tensor.data_ptr())


def writing(launch, *kinds):
    """A workload that allocates a tensor for each (shape, dtype), and passes them after its inputs."""

    def workload(*inputs):
        outputs = [torch.empty(shape, dtype=dtype) for shape, dtype in kinds]
        launch(*inputs, *outputs)
        return outputs

    return workload


def like(tensor, dtype=None):
    return tensor.shape, dtype or tensor.dtype


def preshuffled(weights):
    """AMD's layout for weights: tiles of 16 rows by 16 bytes."""
    raw = weights.view(torch.uint8)
    return raw.view(len(raw) // 16, 16, -1, 16).transpose(1, 2).contiguous().view(raw.shape).view(weights.dtype)


@case("gfx942")
def softmax():
    from kernels.norm.softmax_kernel import build_softmax_module

    x, launch = normal(ROWS, COLUMNS), build_softmax_module(ROWS, COLUMNS, "bf16")
    return [x], writing(lambda *tensors: launch(*tensors, ROWS), like(x)), [x.float().softmax(-1)]


@case("gfx942")
def softmax_backward():
    from kernels.norm.softmax_bwd_kernel import build_softmax_bwd_module

    given, y = torch.randn(ROWS, 1000), torch.randn(ROWS, 1000).softmax(-1)
    launch, expected = build_softmax_bwd_module(1000, "f32"), y * (given - (given * y).sum(-1, keepdim=True))
    return [given, y], writing(lambda *tensors: launch(*tensors, ROWS), like(y)), [expected]


@case("gfx942")
def rmsnorm():
    from kernels.norm.rmsnorm_kernel import EPS, build_rmsnorm_module

    x, scale, launch = normal(ROWS, COLUMNS), normal(COLUMNS), build_rmsnorm_module(COLUMNS, "bf16")
    expected = F.rms_norm(x.float(), [COLUMNS], scale.float(), EPS)
    return [x, scale], writing(lambda *tensors: launch(*tensors, ROWS), like(x)), [expected]


@case("gfx950")
def add_and_rmsnorm():
    from kernels.norm.rmsnorm_kernel import EPS, build_fused_add_rmsnorm_module

    x, residual, scale = (normal(*shape, dtype=torch.float16) for shape in [(ROWS, 3000), (ROWS, 3000), (3000,)])
    launch, total = build_fused_add_rmsnorm_module(3000, "f16"), x.float() + residual.float()
    workload = writing(lambda *tensors: launch(*tensors, ROWS), like(x), like(x))
    return [x, residual, scale], workload, [F.rms_norm(total, [3000], scale.float(), EPS), total]


@case("gfx942")
def rmsnorm_to_int8():
    from kernels.norm.rmsnorm_kernel import EPS, build_rmsnorm_dynamicquant_module

    x, scale, launch = normal(ROWS, COLUMNS), normal(COLUMNS), build_rmsnorm_dynamicquant_module(COLUMNS, "bf16")
    normalised = F.rms_norm(x.float(), [COLUMNS], scale.float(), EPS)
    steps = normalised.abs().amax(-1) / 127
    workload = writing(lambda *tensors: launch(*tensors, ROWS), like(x, torch.int8), like(steps))
    return [x, scale], workload, [(normalised / steps[:, None]).trunc(), steps]


@case("gfx950")
def layernorm():
    from kernels.norm.layernorm_kernel import EPS, build_layernorm_module

    x, scale, bias = normal(ROWS, 8192), normal(8192), normal(8192)
    launch, expected = (
        build_layernorm_module(8192, "bf16"),
        F.layer_norm(x.float(), [8192], scale.float(), bias.float(), EPS),
    )
    workload = writing(lambda *tensors: launch(*(pointer(tensor, fx.BFloat16) for tensor in tensors), ROWS), like(x))
    return [x, scale, bias], workload, [expected]


@case("gfx942")
def layernorm_backward():
    from kernels.norm.layernorm_kernel import EPS, build_layernorm_bwd_module

    x, scale, bias = (torch.randn(*shape, requires_grad=True) for shape in [(ROWS, 1000), (1000,), (1000,)])
    given, launch = torch.randn(ROWS, 1000), build_layernorm_bwd_module(1000, "f32")
    expected = torch.autograd.grad(F.layer_norm(x, [1000], scale, bias, EPS), [x, scale, bias], given)

    def workload(*inputs):
        outputs = torch.empty(ROWS, 1000), torch.zeros(1000), torch.zeros(1000)  # The last two are summed by atomics.
        launch(*(pointer(tensor, fx.Float32) for tensor in (*inputs, *outputs)), ROWS)
        return outputs

    inputs = x, scale, given, x.mean(-1), (x.var(-1, unbiased=False) + EPS).rsqrt()
    return [tensor.detach() for tensor in inputs], workload, expected


@case("gfx942")
def top_k_gating():
    from kernels.moe.topk_gating_softmax_kernel import build_topk_gating_softmax_module

    logits, launch = torch.randn(50, 128), build_topk_gating_softmax_module(128, 4, "f32")
    weights, experts = logits.softmax(-1).topk(4)
    kinds = like(weights), like(experts, torch.int32), like(experts, torch.int32)
    places = torch.arange(4) * 50 + torch.arange(50)[:, None]
    expected = [weights / weights.sum(-1, keepdim=True), experts, places]
    return [logits], writing(lambda *tensors: launch(*tensors, 50), *kinds), expected


@case("gfx942")
def rotary_cache():
    from kernels.attention.fused_rope_cache_kernel import build_fused_rope_cache_module

    tokens, launch = 16, build_fused_rope_cache_module(64, num_q_heads=8, num_kv_heads=2)
    q, k, v = normal(tokens, 8, 64), normal(tokens, 2, 64), normal(tokens, 2, 64)
    positions, slots, angles = torch.randperm(40)[:tokens].int(), torch.randperm(tokens).int(), torch.randn(40, 32)
    cos, sin = angles.cos().bfloat16(), angles.sin().bfloat16()

    def rotated(x):
        (first, second), c, s = x.float().chunk(2, -1), cos[positions, None].float(), sin[positions, None].float()
        return torch.cat([first * c - second * s, second * c + first * s], -1)

    cache = (1, tokens, 2, 64), torch.bfloat16
    workload = writing(lambda scale, *tensors: launch(*tensors, tokens, scale, scale), cache, cache, like(q), like(k))
    expected = [rotated(k)[None, slots.argsort()], v[None, slots.argsort()], rotated(q), rotated(k)]
    return [torch.ones(1), q, k, v, positions, cos, sin, slots], workload, expected


def _preshuffle_gemm(name, dtype, **options):
    from kernels.gemm.preshuffle_gemm import compile_preshuffle_gemm

    m, n, k = 100, 256, 768
    a, b, scales = normal(m, k, dtype=dtype), normal(n, k, dtype=dtype), [torch.rand(128), torch.rand(n)]
    launch = compile_preshuffle_gemm(N=n, K=k, tile_m=64, tile_n=128, tile_k=128, in_dtype=name, **options)
    expected = a.float() @ b.float().T * (scales[0][:m, None] * scales[1] if name == "fp8" else 1)

    def run(a, b, row_scales, column_scales, out):
        launch(out.view(-1), a.view(-1), b.view(-1), row_scales, column_scales, out.view(-1), m, n, None)

    return [a, preshuffled(b), *scales], writing(run, like(expected, torch.bfloat16)), [expected]


@case("gfx942")
def preshuffle_gemm_bf16():
    return _preshuffle_gemm("bf16", torch.bfloat16)


@case("gfx942")
def preshuffle_gemm_fp8():
    return _preshuffle_gemm("fp8", torch.float8_e4m3fnuz, lds_stage=1)


@case("gfx950")
def preshuffle_gemm_fp8_direct_to_lds():
    return _preshuffle_gemm("fp8", torch.float8_e4m3fn, use_async_copy=True)


def _row_scaled_gemm(launch, m, n, k):
    a, b = (normal(rows, k, dtype=torch.float8_e4m3fn) for rows in (m, n))
    row_scales, column_scales = torch.rand(m), torch.rand(n)
    expected = a.float() @ b.float().T * row_scales[:, None] * column_scales

    def run(a, b, row_scales, column_scales, out):
        a, b = (matrix.view(torch.int8).view(-1) for matrix in (a, b))
        launch(a, b, out.view(-1), row_scales, column_scales, m, n, None)

    return [a, b, row_scales, column_scales], writing(run, like(expected, torch.bfloat16)), [expected]


@case("gfx950")
def fp8_gemm_4_waves():
    from kernels.gemm.fp8_gemm_4wave import compile_fp8_gemm_4w

    return _row_scaled_gemm(compile_fp8_gemm_4w(K=512, BLOCK_M=128, BLOCK_N=128), 256, 256, 512)


@case("gfx950")
def fp8_gemm_8_waves():
    from kernels.gemm.fp8_gemm_8wave import compile_fp8_gemm_8w

    return _row_scaled_gemm(compile_fp8_gemm_8w(K=512, BLOCK_M=128), 256, 256, 512)


@case("gfx950")
def fp8_gemm_8_waves_with_the_missing_wait():
    """As it is, the kernel reads its last tiles with their copies in flight. Here the loop's last wait is for all."""
    from kernels.gemm import fp8_gemm_8wave

    inputs, workload, expected = _row_scaled_gemm(fp8_gemm_8wave.compile_fp8_gemm_8w(K=512, BLOCK_M=128), 256, 256, 512)
    wait, numbers = fp8_gemm_8wave.wait_barrier, itertools.count(1)
    repaired = mock.patch.object(fp8_gemm_8wave, "wait_barrier", lambda left: wait(0 if next(numbers) == 4 else left))
    return inputs, repaired(workload), expected


def _mx_gemm(left_format):
    from kernels.gemm.mxfp4_preshuffle import launch_gemm

    m, n, k = 128, 256, 768

    def operand(rows, name):
        scales = torch.randint(124, 130, (rows, k // 32), dtype=torch.uint8)
        if name == "fp4":
            codes = torch.randint(0, 256, (rows, k // 2), dtype=torch.uint8)
            values = FP4[torch.stack([codes & 15, codes >> 4], -1).view(rows, k).long()]
        else:
            values = (codes := normal(rows, k, dtype=torch.float8_e4m3fn)).float()
        shuffled = scales.view(rows // 32, 2, 16, k // 256, 2, 4).permute(0, 3, 5, 2, 4, 1).contiguous()
        return codes, shuffled, values * 2 ** (scales.float() - 127).repeat_interleave(32, 1)

    def run(*tensors):
        settings = n, k, 64, 128, 256, left_format, "bf16", "fp4", 1, *[-1] * 6, 0
        launch_gemm(*map(pointer, (tensors[-1], *tensors[:-1])), m, n, None, *settings)

    (a, a_scales, left), (b, b_scales, right) = operand(m, left_format), operand(n, "fp4")
    return [a, preshuffled(b), a_scales, b_scales], writing(run, ((m, n), torch.bfloat16)), [left @ right.T]


@case("gfx950")
def mxfp4_gemm():
    return _mx_gemm("fp4")


@case("gfx950")
def mxfp8_by_mxfp4_gemm():
    return _mx_gemm("fp8")


@case("gfx950")
def gemm_16_bit():
    from kernels.gemm.gemm_a16w16_gfx950 import gemm_a16w16

    a, b = normal(200, 256), normal(256, 256)
    tiles = {"block_m": 128, "block_n": 128, "n_waves": 2, "use_half_tile_interleaved": False}
    return [a, b], lambda a, b: gemm_a16w16(a, b, user_kwargs=tiles, layout="nn"), [a.float() @ b.float()]


@case("gfx942")
def flash_attention():
    from kernels.attention.flash_attn_generic import build_flash_attn_func_module_primary

    q, k, v = (normal(1, 256, 2, 128) for _ in range(3))
    launch = build_flash_attn_func_module_primary(2, 128, dtype_str="bf16")
    expected = F.scaled_dot_product_attention(*(tensor.float().transpose(1, 2) for tensor in (q, k, v)), is_causal=True)
    workload = writing(lambda *tensors: launch(*(tensor.view(-1) for tensor in tensors), 1, 256), like(q))
    return [q, k, v], workload, [expected.transpose(1, 2)]
