"""Putting a model's function into a migrated file."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from maxagent.migration.repair.splicing import CREDIT, SpliceError, splice

MIGRATED = '''"""Doc."""
import jax


class Block:
\t# Mine.
\t# TODO(migration): no rule.
\tdef __call__(self, x):
\t\treturn None

\tdef other(self):  # Stays.
\t\treturn 1
'''


@given(st.sampled_from(["  ", "    ", "\t"]), st.booleans())
def test_a_splice_changes_its_function_alone_and_brings_what_it_needs(unit, under_class):
    method = ["def __call__(self, x):", f"{unit}return helper(x)"]
    lines = ["class Block:", *(unit + line for line in method)] if under_class else method
    answer = "\n".join(
        ["from jax import lax", "def unused(): pass", "def helper(x):", f"{unit}return lax.neg(jnp.abs(x))", *lines, ""]
    )
    spliced = splice(MIGRATED, answer, "Block.__call__", "m")
    credit = CREDIT.format(model="m")
    helper = (
        f"import jax.numpy as jnp\nfrom jax import lax\n\n\n# {credit}\ndef helper(x):\n\treturn lax.neg(jnp.abs(x))\n"
    )
    expected = MIGRATED.replace("import jax\n", f"import jax\n{helper}").replace("None", "helper(x)")
    assert (spliced.function, spliced.source) == (
        "Block.__call__",
        expected.replace("TODO(migration): no rule.", credit),
    )


@pytest.mark.parametrize(
    ("answer", "phrase"),
    [
        ("def __call__(self, x):\n    import torch", "imports torch"),
        ("def __call__(self, x):\n    return open('answers')", "may not use open"),
        ("def __call__(self, y):\n    return y", "keep its parameters"),
        ("def __call__(self, x):\n    return x\ndef other(self):\n    return 2", "changes 2"),
        ("def __call__(self, x):\n    return x\ndef state_dict(self):\n    return {}", "cannot be added"),
        ("def __call__(self, x):\n    return x\ndef jax():\n    pass", "cannot be added"),
        ("jax.numpy.abs = None\ndef __call__(self, x):\n    return x", "top level"),
    ],
)
def test_a_splice_that_reaches_further_is_refused(answer, phrase):
    with pytest.raises(SpliceError, match=phrase):
        splice(MIGRATED, answer, "Block.__call__", "m")


@pytest.mark.parametrize("parameters", ["x, scale=1.0", "x, scale", "x, *, scale=2.0"])
def test_a_splice_keeps_defaults_that_no_example_may_use(parameters):
    with pytest.raises(SpliceError, match="must keep its parameters"):
        splice("def f(x, scale=2.0):\n    return x\n", f"def f({parameters}):\n    return -x\n", "f", "m")
