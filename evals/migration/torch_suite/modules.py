"""Runs PyTorch's module suite, `module_db`, through the rewriter, and compares values, dtypes, gradients and buffers.

    python evals/migration/torch_suite/modules.py --only 'nn.Conv.*' --jobs 2 --results /tmp/module_db

For each entry it draws `--cap` samples in each of bfloat16, float16, float64 and, if the entry lists it, complex64, and
six times as many in float32. Each is built by migrated code and given PyTorch's weights, perturbed where they start as
constants. It is run as it is and with the edge values of `edges.py`, a fully masked row and all labels ignored, in both
modes where the entry says that they differ. Dropout rates are set to zero. float64 must stay float64 and agree to 1e-9,
in values only. Error inputs are run too. Samples of over 20,000 elements are not drawn.
"""

import inspect
import random
import sys
import warnings
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import compare
import edges
import jax
import jax.numpy as jnp
import module_calls
import numpy as np
import parity
import tally
import torch
from compare import Kind, Outcome
from module_calls import Setting
from spelling import Form, UnspellableError, spell
from tally import Record
from torch.testing._internal.common_modules import module_db
from unspecified import UNSPECIFIED

from maxagent.migration.worker.torch.weights import perturb

MODULES = {entry.name: entry for entry in module_db}
DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.complex64)
DEFAULT_CAP = 1

_LARGEST = 20_000
_TAKE_INDICES = ("nn.Embedding", "nn.NLLLoss", "nn.CrossEntropyLoss")


class _Code(str):
    """Source that stands in a sample for an object with no literal."""

    __repr__ = str.__str__


def _as_code(value: Any) -> Any:
    """A constructor's argument, which has no tensors to be passed in."""
    if isinstance(value, torch.Tensor):
        return _Code(f"torch.tensor({value.tolist()}, dtype={value.dtype})")
    if isinstance(value, torch.nn.TransformerEncoderLayer):
        sizes = value.linear1.in_features, value.self_attn.num_heads, value.linear1.out_features
        options = {"batch_first": value.self_attn.batch_first, "norm_first": value.norm_first}
        options |= {"activation": value.activation, "bias": value.linear1.bias is not None}
        return _Code(_construction(type(value), sizes, options))
    if callable(value) and getattr(torch.nn.functional, getattr(value, "__name__", ""), None) is value:
        return _Code(f"F.{value.__name__}")
    return value


def _arguments(args: Any, kwargs: dict[str, Any]) -> tuple[str, edges.Tensors]:
    """The source of a call's arguments, in which the tensors are `x0`, `x1` and so on."""
    source, tensors = spell(Form("function", "call"), SimpleNamespace(input=_Code("_"), args=args, kwargs=kwargs))
    return source.partition("call(_")[2].removeprefix(", ").removesuffix(")\n"), [tensor.detach() for tensor in tensors]


def _construction(cls: type, args: Any, kwargs: dict[str, Any]) -> str:
    args, names = list(args), list(inspect.signature(cls).parameters)
    if "dropout" in names[: len(args)]:
        args[names.index("dropout")] = 0.0
    elif "dropout" in names:
        kwargs = {**kwargs, "dropout": 0.0}
    source, _ = _arguments(map(_as_code, args), {name: _as_code(value) for name, value in kwargs.items()})
    return f"nn.{cls.__name__}({source})"


def _call(forward: Any) -> tuple[str, edges.Tensors]:
    """Packed sequences are passed and returned padded, as the two libraries store them differently."""
    if not forward.args or not isinstance(forward.args[0], torch.nn.utils.rnn.PackedSequence):
        source, tensors = _arguments(forward.args, forward.kwargs)
        return f"model({source})", tensors
    padded, lengths = torch.nn.utils.rnn.pad_packed_sequence(forward.args[0])
    source, tensors = _arguments([padded, *forward.args[1:]], forward.kwargs)
    packed = f"nn.utils.rnn.pack_padded_sequence(x0, {lengths.tolist()}, enforce_sorted=False)"
    return f"unpacked(*model({source.replace('x0', packed, 1)}))", tensors


class _ModuleProgram(compare.Program):
    """What a layer becomes does not depend on what was observed, so nothing is."""

    def __init__(self, construction: str, call: str, inputs: int) -> None:
        parameters = "".join(f", x{position}" for position in range(inputs))
        self.description = f"{construction}{call.removeprefix('model')}"
        self.source = (
            f"{parity.HEADER}import numpy as np\n"
            f"def build():\n    return {construction}\n"
            "def unpacked(sequence, state):\n    return nn.utils.rnn.pad_packed_sequence(sequence)[0], state\n"
            f"def call(model{parameters}):\n    return {call}\n"
        )
        self.rewritten = parity.rewrite(self.source)
        self.functions: dict[str, Any] = {}
        exec(self.source, self.functions)

    def prepare(self, setting: Setting) -> str:
        """Makes `original` run in this setting, and returns the migrated code that does."""
        self.original = module_calls.under_pytorch(self.functions["build"], self.functions["call"], setting)
        return f"{self.rewritten}from module_calls import *\nf = under_jax(build, call, {setting!r})\n"


def _program(entry: Any, sample: Any, dtype: torch.dtype, by_keyword: bool) -> tuple[_ModuleProgram, edges.Tensors]:
    cls, given = entry.module_cls, sample.constructor_input
    if dtype == torch.float64:
        construction = f"{_construction(cls, given.args, given.kwargs)}.double()"
    elif by_keyword and "dtype" in inspect.signature(cls).parameters:
        construction = _construction(cls, given.args, {**given.kwargs, "dtype": dtype})
    else:
        construction = f"{_construction(cls, given.args, given.kwargs)}.to({dtype})"
    call, tensors = _call(sample.forward_input) if sample.forward_input else ("model", [])
    return _ModuleProgram(construction, call, len(tensors)), tensors


def _with_first_row(mask: torch.Tensor) -> torch.Tensor:
    changed = mask.contiguous().clone()
    changed.view(-1, mask.shape[-1])[0] = True if mask.dtype == torch.bool else -torch.inf
    return changed


def _variants(
    name: str, sample: Any, tensors: edges.Tensors, dtype: torch.dtype, chance: random.Random
) -> Iterator[tuple[str, edges.Tensors]]:
    yield "as given", tensors
    given = sample.constructor_input
    literals = [value for value in (*given.args, *given.kwargs.values()) if isinstance(value, float)] + [3, -3, 6]
    yield from edges.value_edges(tensors, dtype, literals, chance, name in _TAKE_INDICES)
    named = {key: value for key, value in sample.forward_input.kwargs.items() if isinstance(value, torch.Tensor)}
    for position, key in enumerate(named, len(tensors) - len(named)):
        if key.endswith("mask"):
            yield (
                "a fully masked row",
                [*tensors[:position], _with_first_row(tensors[position]), *tensors[position + 1 :]],
            )
    if name in _TAKE_INDICES[1:] and tensors[-1].dtype == torch.int64:
        yield (
            "all labels ignored",
            [*tensors[:-1], torch.full_like(tensors[-1], given.kwargs.get("ignore_index", -100))],
        )


def _check_float64(program: _ModuleProgram, tensors: edges.Tensors, code: str) -> Outcome:
    """As migrated code holds float64: in explicit arrays, with JAX's defaults left at 32 bits."""
    namespace: dict[str, Any] = {}
    exec(code, namespace)

    def run() -> compare.Arrays:
        arrays = [compare.to_numpy(tensor) for tensor in tensors]
        inputs = [jnp.asarray(array, jnp.float64 if array.dtype == np.float64 else None) for array in arrays]
        return list(map(np.asarray, jax.tree.leaves(jax.jit(namespace["f"])(*inputs))))

    try:
        expected = compare.run_pytorch(program, tensors).values
    except Exception as error:
        return compare.refusal(error, run)
    try:
        actual = run()
    except Exception as error:
        return Outcome(Kind.RAISES, repr(error)[:160])
    if any(
        theirs.dtype == np.float64 and ours.dtype != np.float64 for ours, theirs in zip(actual, expected, strict=False)
    ):
        return Outcome(Kind.DIFFERS, "float64 was narrowed")
    found = compare.difference(actual, expected, tolerance=1e-9)
    return Outcome(Kind.DIFFERS, f"value {found}") if found else Outcome(Kind.AGREES)


def _run_sample(entry: Any, sample: Any, dtype: torch.dtype, chance: random.Random, is_error: bool) -> Iterator[Record]:
    program, tensors = _program(entry, sample, dtype, by_keyword=chance.random() < 0.5)
    if "TODO(migration)" in program.rewritten:
        yield Record(Kind.MARKED, "nothing", program.description)
        return
    try:
        model = program.functions["build"]()
    except Exception as error:
        exec(program.rewritten, migrated := dict[str, Any]())
        yield Record(compare.refusal(error, lambda: [migrated["build"]()][:0]).kind, "nothing", program.description)
        return
    perturb(model, constants=True)
    state, specified = model.state_dict(), UNSPECIFIED.get(entry.name)
    is_plain = is_error or dtype == torch.float64
    variants = [("as given", tensors)] if is_plain else list(_variants(entry.name, sample, tensors, dtype, chance))
    for training in (True, False) if entry.train_and_eval_differ else (True,):
        code = program.prepare(Setting(tuple(state), training))
        for edge, variant in variants:
            arguments = [*state.values(), *variant]
            if dtype == torch.float64:
                outcome = _check_float64(program, arguments, code)
            else:
                outcome = compare.check(program, arguments, code, specified)
            shapes = ", ".join(f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}" for tensor in variant)
            mode = "train" if training else "eval"
            yield Record(outcome.kind, "nothing", f"{program.description} on {shapes} ({edge}, {mode})", outcome.detail)


def _is_small(sample: Any) -> bool:
    leaves = torch.utils._pytree.tree_leaves([sample.forward_input.args, sample.forward_input.kwargs])
    return all(leaf.numel() <= _LARGEST for leaf in leaves if isinstance(leaf, torch.Tensor))


def run_module(name: str, cap: int, seed: int, dtypes: tuple[torch.dtype, ...] = DTYPES) -> list[Record]:
    entry, chance, records = MODULES[name], random.Random(f"{name} {seed}"), []
    torch.manual_seed(seed)
    options = {"device": "cpu", "requires_grad": False, "training": True}

    def add(sample: Any, dtype: torch.dtype, is_error: bool = False) -> None:
        try:
            records.extend(_run_sample(entry, sample, dtype, chance, is_error))
        except UnspellableError as error:
            records.append(Record(Kind.NOT_RUN, "nothing", name, str(error)))

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for dtype in dtypes:
            if dtype.is_complex and dtype not in entry.dtypes:
                continue
            samples = list(filter(_is_small, entry.module_inputs_func(entry, dtype=dtype, **options)))
            for sample in chance.sample(samples, min(len(samples), cap * 6 if dtype == torch.float32 else cap)):
                add(sample, dtype)
        errors = (
            entry.module_error_inputs_func(entry, dtype=torch.float32, **options)
            if entry.module_error_inputs_func
            else []
        )
        for error in chance.sample(errors, min(len(errors), cap * 8)):
            add(error.module_error_input, torch.float32, is_error=True)
    return records


if __name__ == "__main__":
    torch.set_num_threads(1)
    sys.exit(tally.main(__doc__, list(MODULES), run_module, DEFAULT_CAP))
