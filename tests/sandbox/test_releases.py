"""What the supported releases of JAX trace differently has the same meaning to the drafter, the judge and a patch."""

import jax
import jax.numpy as jnp
import numpy as np
from interpreted_drafts import assert_same, drafts, drawn
from judging import assert_verdict, verdict_on

from maxagent.optimization.emitted.matching import describe
from maxagent.sandbox.worker.releases import scan_arity


def test_a_scans_operands_are_counted_by_role():
    def function(weight, rows):
        return jax.lax.scan(lambda pair, row: ((pair[1] * weight, row), row), (rows[0], rows[1]), rows)

    assert scan_arity(jax.make_jaxpr(function)(*drawn((4,), (3, 4))).eqns[-1].params) == (1, 2)


def test_compound_primitives_are_drafted():
    def function(x):
        slope = jax.grad(lambda x: jnp.tanh(x).sum())(x)
        return jnp.log2(x * x + 1) + slope + jnp.polyval(jnp.array([3.0, 0.0, -1.0]), x) + jnp.ldexp(x, 2)

    inputs = drawn((16, 128))
    inputs[0][0, :3] = 0, 30, -30
    assert_same(drafts(function, inputs)[0].source, function, inputs)


def test_the_judge_reads_an_operation_that_is_traced_as_an_object():
    doubled = "lambda x: jnp.ldexp(by_rows(lambda block: 2 * block, x), 1)"
    assert_verdict(verdict_on("tpu-v6e", "draw(0, 64, 128)", "lambda x: jnp.ldexp(x, 2)", doubled), "correct")


def test_a_patch_tells_such_operations_apart_by_their_options():
    def traced(side):
        return describe(jax.make_jaxpr(lambda x: jnp.searchsorted(x, x, side))(np.ones(4, "f")))

    assert traced("left") == traced("left") != traced("right")
