"""Finding out, by tracing a model, how it multiplies by the weights that have LoRA adapters."""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from flax import nnx

from maxagent.migration.emitted.support.module import _joined

_VALUE_PRESERVING_PRIMITIVES = ("convert_element_type", "copy", "sharding_constraint", "reshard", "stop_gradient")
_CALLING_PRIMITIVES = ("jit", "remat2", "scan", "cond")


class _Product(NamedTuple):
    """The axes of a weight that a matrix product sums over, and those that it shares with the other operand."""

    contracting: tuple[int, ...]
    batch: tuple[int, ...] = ()


def _collect_uses(jaxpr: Any, keys: dict[int, str], uses: dict[str, list[_Product | None]]) -> None:
    """Add each use of the variables that `keys` names by `id`. A use that is no matrix product is None."""
    for equation in jaxpr.eqns:
        operands = {place: keys[id(operand)] for place, operand in enumerate(equation.invars) if id(operand) in keys}
        if not operands:
            continue
        if equation.primitive.name in _VALUE_PRESERVING_PRIMITIVES:
            keys[id(equation.outvars[0])] = operands[0]
        elif equation.primitive.name in _CALLING_PRIMITIVES:
            for called in equation.params.get("branches") or [equation.params["jaxpr"]]:
                body, count = getattr(called, "jaxpr", called), len(equation.invars)
                _collect_uses(body, {id(body.invars[place - count]): key for place, key in operands.items()}, uses)
        elif equation.primitive.name == "dot_general":
            contracting, batch = equation.params["dimension_numbers"]
            for side, key in operands.items():
                uses[key].append(_Product(tuple(contracting[side]), tuple(batch[side])))
        else:
            for key in operands.values():
                uses[key].append(None)
    for output in jaxpr.outvars:
        if id(output) in keys:
            uses[keys[id(output)]].append(None)


def _traced_uses(model: Any, watched: Sequence[tuple[str, str]], training: bool) -> dict[str, list[_Product | None]]:
    """By key, the uses of the `watched` variables, each a module's path and a name, in the call that qwix adapted."""
    import qwix

    unquantised = {"weight_qtype": None, "act_qtype": None, "act_static_scale": None}
    rules = [dataclasses.replace(rule, **unquantised) for rule in model._qwix_provider._rules]
    provider = qwix.LoraProvider(rules, disable_jit=model._qwix_provider.disable_jit)
    leaves, structure = jax.tree.flatten(model._first_call)
    modules = dict(model._walk())
    variables = [getattr(modules[path], name) for path, name in watched]

    def call(weights: list[jax.Array], arrays: list[jax.Array]) -> None:
        duplicate, remaining = nnx.clone(model), iter(arrays)
        duplicate.train(training)
        parts = dict(duplicate._walk())
        for (path, name), variable, weight in zip(watched, variables, weights, strict=True):
            setattr(parts[path], name, type(variable)(weight))
        inputs = [next(remaining) if isinstance(leaf, jax.ShapeDtypeStruct) else leaf for leaf in leaves]
        args, kwargs = jax.tree.unflatten(structure, inputs)
        methods = [model._qwix_call_method]
        qwix.apply_lora_to_model(duplicate, provider, *args, methods=methods, rngs=nnx.Rngs(0), **kwargs)

    shapes = [jax.ShapeDtypeStruct(variable.shape, variable.dtype) for variable in variables]
    jaxpr = jax.make_jaxpr(call)(shapes, [leaf for leaf in leaves if isinstance(leaf, jax.ShapeDtypeStruct)]).jaxpr
    keys = {id(argument): _joined(*place) for argument, place in zip(jaxpr.invars, watched, strict=False)}
    uses: dict[str, list[_Product | None]] = defaultdict(list)
    _collect_uses(jaxpr, keys, uses)
    return uses
