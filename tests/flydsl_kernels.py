"""FlyDSL kernels of a few lines, each with one input `x` and one output `out` of the same shape."""

import textwrap

TEMPLATE = """import flydsl.compiler as flyc, flydsl.expr as fx, torch
from flydsl._mlir.dialects import llvm
@flyc.kernel
def body(x: fx.Tensor, out: fx.Tensor):
    row, t = fx.block_idx.x, fx.thread_idx.x
    lds = fx.SharedAllocator().allocate(fx.Array[fx.Float32, {lds}, 16]).peek().view(fx.make_layout({lds}, 1))
{body}
@flyc.jit
def launch(x: fx.Tensor, out: fx.Tensor, stream: fx.Stream):
    body(x, out).launch(grid=({grid},), block=({block},), stream=stream)
def workload(x):
    out = {out}
    launch(flyc.from_torch_tensor(x), flyc.from_torch_tensor(out), torch.cuda.current_stream())
    return out
"""


def flydsl(body, grid="x.shape.unpack()[0]", block=128, lds=128, out="torch.empty_like(x)"):
    """The source of a kernel file in which `body` starts on line 7."""
    body = textwrap.indent(textwrap.dedent(body).strip(), "    ")
    return TEMPLATE.format(body=body, grid=grid, block=block, lds=lds, out=out)
