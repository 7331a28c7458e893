"""The migrated models and functions against outputs that PyTorch computed. Run with pytest; torch is not needed."""

import ast
import importlib
import importlib.util
import json
import random
import sys
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from maxagent.migration.emitted.parity_kit.example_guard import ExampleGuard, as_example
from maxagent.migration.emitted.parity_kit.results import attribute_leaves, dtypes_agree
from maxagent.migration.emitted.parity_kit.routes import follow, replacing
from maxagent.migration.emitted.parity_kit.trees import decode, is_portable, leaves, seeded_weight

HERE = Path(__file__).parent
PLAN = json.loads((HERE / "cases.json").read_text(encoding="utf-8"))

if not (HERE.parent / "src/__init__.py").exists():
    sys.path.insert(0, str(HERE.parent / "src"))
sys.path.insert(0, str(HERE.parent))
if PLAN["package"]:  # The examples know the project by the name that it had.
    spec: Any = importlib.util.spec_from_file_location(PLAN["package"], HERE.parent / "__init__.py")
    spec.loader.exec_module(sys.modules.setdefault(PLAN["package"], importlib.util.module_from_spec(spec)))


def is_array(value: Any) -> bool:
    return isinstance(value, jax.Array | nnx.Variable)


def build(index: int) -> Any:
    """Run the migrated examples up to the one at `index`, and return that one."""
    namespace: dict[str, Any] = {"__name__": __name__}
    file = HERE / "migrated_examples.py"
    guarded = ExampleGuard(PLAN["fatal_statements"]).guard(ast.parse(file.read_bytes()))
    seed()
    exec(compile(guarded, file, "exec", dont_inherit=True), namespace)
    examples = iter(namespace["examples"]())
    for _ in range(index):
        next(examples)
        seed()
    return as_example(next(examples))


def seed() -> None:
    random.seed(0)
    np.random.seed(0)


def outputs(returned: Any) -> dict[str, Any]:
    return {label: leaf[...] for label, leaf in leaves(returned, is_array, "output")}


def module_results(case: dict[str, Any], example: Any, weights: dict[str, Any], inputs: list[Any]) -> dict[str, Any]:
    model = example.model()
    model = getattr(model, "__self__", model).eval()  # The example may yield `model.forward`.
    model.load_state_dict(weights)
    twin = None if is_portable(case["arguments"]) else example.arguments()

    def call(model: Any, inputs: list[jax.Array]) -> dict[str, Any]:
        args, kwargs = decode(case["arguments"], inputs, twin)
        return outputs(model(*args, **kwargs))

    results = (nnx.jit(call) if case["jittable"] else call)(model, inputs)
    return {**results, **{label: leaf[...] for label, leaf in attribute_leaves(model, case["attributes"], is_array)}}


def function_results(case: dict[str, Any], example: Any, weights: dict[str, Any], inputs: list[Any]) -> dict[str, Any]:
    """Each key of `weights` begins with the name of one of the modules that the call holds."""
    (captured, *arguments), _ = decode(case["arguments"], inputs, (([], *example.arguments()), {}))
    call = [example.model(), *arguments]
    for name, routes in case["function"]["modules"].items():
        own = {key.partition(".")[2]: array for key, array in weights.items() if key.startswith(f"{name}.")}
        follow(call, routes[0]).eval().load_state_dict(own)
    with replacing(call, zip(case["function"]["captured"], captured, strict=True)):
        return outputs(call[0](*call[1], **call[2]))


@pytest.mark.parametrize("case", PLAN["cases"], ids=lambda case: case["name"])
def test_matches_pytorch(case: dict[str, Any]) -> None:
    """Load the weights that PyTorch had, call the model or function on the same inputs, and compare every result."""
    stored = np.load(HERE / case["file"])
    example = build(case["example"])
    weights = {key: stored[name] for key, name in case["weights"].items()}
    weights |= {key: seeded_weight(*recipe) for key, recipe in case["seeded_weights"].items()}
    inputs = [jnp.asarray(stored[name], dtype) for name, dtype in case["inputs"]]
    with jax.default_matmul_precision("highest"):
        actual = (function_results if case["function"] else module_results)(case, example, weights, inputs)
    for label, result in case["results"].items():
        expected, found = stored[result["array"]], actual[label]
        if result["dtype"] and isinstance(found, jax.Array):
            assert dtypes_agree(result["dtype"], str(found.dtype)), f"{label} is {found.dtype}"
        if expected.dtype.kind in "fc":
            # The relative part is for masks, which the scale leaves out.
            tolerance = result["tolerance"]
            values = np.asarray(found).astype(expected.dtype)
            np.testing.assert_allclose(values, expected, tolerance, tolerance * result["scale"], err_msg=label)
        else:
            np.testing.assert_array_equal(found, expected, err_msg=label)
