"""Runs PyTorch's operator suite, `op_db`, through the rewriter, and compares values, dtypes and gradients.

    python evals/migration/torch_suite/operators.py --only 'sum|linalg[.].*' --jobs 2 --results /tmp/op_db

For each entry and each dtype that it supports on a CPU, it draws `--cap` of the entry's samples and reference inputs,
and four times as many in float32. float64 and complex128 reach JAX as their 32-bit twins, which stand for them.
Samples take turns at the entry's forms: function, method, in place, and aliases. Each is run as it is and with the
edge values of `edges.py`, on code that was rewritten after observing it, another example, and nothing. Error inputs
are run too. Reference inputs of over 2,000 elements are not drawn.
"""

import functools
import itertools
import random
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import compare
import edges
import tally
import torch
from compare import Kind, Program
from spelling import Form, UnspellableError, forms_of, spell
from tally import Record
from torch.testing._internal.common_methods_invocations import op_db
from unspecified import UNSPECIFIED

OPERATORS = {operator.full_name: operator for operator in op_db}
DTYPES = (
    *(torch.float32, torch.bfloat16, torch.float16, torch.complex64),
    *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool),
)
DEFAULT_CAP = 1

_LARGEST = 2000
_MOST_GENERATED = 600
_SIZED_BY_VALUES = ("bincount", "repeat_interleave", "nn.functional.one_hot")  # Large ones would take all memory.
_CRASH_ON_INFINITY = ("nn.functional.grid_sample",)  # PyTorch's own kernel does.
_TAKE_INDICES = ("gather", "scatter", "index_", "take", "__getitem__", "one_hot", "embedding", "nll_", "cross_entropy")


def _tensors_in(sample: Any) -> list[torch.Tensor]:
    leaves = torch.utils._pytree.tree_leaves([sample.input, sample.args, sample.kwargs])
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]


def _samples(operator: Any, dtype: torch.dtype, count: int, chance: random.Random) -> list[Any]:
    """Half from the samples, and half from the reference inputs, where the entry has both."""
    generators = [operator.sample_inputs, *([operator.reference_inputs] if operator.reference_inputs_func else [])]
    pools = []
    for generate in generators:
        generated = list(itertools.islice(generate("cpu", dtype), _MOST_GENERATED))
        pool = [sample for sample in generated if all(tensor.numel() <= _LARGEST for tensor in _tensors_in(sample))]
        pools.append(chance.sample(pool, len(pool)) or generated[:1])
    alternating = itertools.chain.from_iterable(itertools.zip_longest(*pools))
    return [_without_dropout(operator.name, sample) for sample in alternating if sample is not None][:count]


def _without_dropout(name: str, sample: Any) -> Any:
    """So that attention's values can be compared."""
    if "dropout_p" in sample.kwargs:
        sample.kwargs["dropout_p"] = 0.0
    elif name == "nn.functional.multi_head_attention_forward":
        sample.args = (*sample.args[:9], 0.0, *sample.args[10:])
    return sample


def _accepts(program: Program, tensors: edges.Tensors) -> bool:
    try:
        program.original(*(tensor.clone() for tensor in tensors))
    except Exception:
        return False
    return True


def _described(program: Program, tensors: edges.Tensors, edge: str) -> str:
    statements = program.source.partition("def f(")[2].splitlines()[1:]
    arrays = ", ".join(f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}" for tensor in tensors)
    return f"{'; '.join(line.strip().removeprefix('return ') for line in statements)} on {arrays} ({edge})"


class _Entry:
    def __init__(self, name: str, seed: int) -> None:
        self.operator, self.chance = OPERATORS[name], random.Random(f"{name} {seed}")
        self.forms = forms_of(self.operator)
        self._turns = itertools.cycle(self.forms)
        self._program = functools.cache(Program)

    def spelled(self, sample: Any, form: Form) -> tuple[Program, edges.Tensors]:
        source, tensors = spell(form, sample)
        return self._program(source), [tensor.detach() for tensor in tensors]

    def in_next_form(self, sample: Any) -> tuple[Program, edges.Tensors]:
        """A form may not fit a sample: in place, for one, the result cannot be broadcast."""
        if isinstance(sample.input, torch.Tensor):
            program, tensors = self.spelled(sample, next(self._turns))
            if _accepts(program, tensors):
                return program, tensors
        return self.spelled(sample, self.forms[0])

    def run(self, program: Program, tensors: edges.Tensors, dtype: torch.dtype, sample: Any) -> Iterator[Record]:
        own = program.migrate(program.observe(tensors))
        if "TODO(migration)" in own:
            yield Record(Kind.MARKED, "itself", _described(program, tensors, "as given"))
            return
        codes = {"itself": own, "nothing": program.migrate(compare.NO_OBSERVATIONS)}
        others = [other for other in edges.other_examples(tensors, dtype) if tensors and _accepts(program, other)]
        if others:
            codes["another"] = program.migrate(program.observe(self.chance.choice(others)))
        literals = [value for value in (*sample.args, *sample.kwargs.values()) if isinstance(value, int | float)]
        literals = [value for value in literals if abs(value) < 100]
        has_indices = any(word in self.operator.name for word in _TAKE_INDICES)
        variants = [("as given", tensors), *edges.value_edges(tensors, dtype, literals, self.chance, has_indices)]
        if self.operator.name in _CRASH_ON_INFINITY:
            variants = [(edge, variant) for edge, variant in variants if not variant[1].isinf().any()]
        for edge, variant in variants:
            if edge != edges.LARGE_INTEGERS or self.operator.name not in _SIZED_BY_VALUES:
                yield from self.records(program, variant, edge, codes)
        mixed = edges.mixed_dtypes(tensors, dtype, self.chance)
        if mixed and _accepts(program, mixed):
            codes |= {"itself": program.migrate(program.observe(mixed)), "another": own}
            yield from self.records(program, mixed, "mixed dtypes", codes)

    def records(self, program: Program, tensors: edges.Tensors, edge: str, codes: dict[str, str]) -> Iterator[Record]:
        specified = UNSPECIFIED.get(self.operator.full_name) or UNSPECIFIED.get(self.operator.name)
        outcomes = {code: compare.check(program, tensors, code, specified) for code in set(codes.values())}
        for observed, code in codes.items():
            outcome = outcomes[code]
            yield Record(outcome.kind, observed, _described(program, tensors, edge), outcome.detail)

    def run_once(self, sample: Any, form: Form, edge: str) -> Iterator[Record]:
        program, tensors = self.spelled(sample, form)
        yield from self.records(program, tensors, edge, {"itself": program.migrate(program.observe(tensors))})


def run_operator(name: str, cap: int, seed: int, dtypes: tuple[torch.dtype, ...] = DTYPES) -> list[Record]:
    entry, records = _Entry(name, seed), []
    operator = entry.operator
    supported = [dtype for dtype in dtypes if dtype in operator.supported_dtypes("cpu")]
    if not entry.forms or not supported:
        return []

    def add(step: Any, *arguments: Any) -> None:
        try:
            records.extend(step(*arguments))
        except UnspellableError as error:
            records.append(Record(Kind.NOT_RUN, "itself", name, str(error)))

    def run_sample(sample: Any, dtype: torch.dtype) -> Iterator[Record]:
        return entry.run(*entry.in_next_form(sample), dtype, sample)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for dtype in supported:
            samples = _samples(operator, dtype, cap * 4 if dtype == torch.float32 else cap, entry.chance)
            for sample in samples:
                add(run_sample, sample, dtype)
            if samples and dtype == supported[0] and operator.supports_out and entry.forms[0].style == "function":
                add(entry.run_once, samples[0], Form("out", entry.forms[0].name), "out=")
        errors = list(operator.error_inputs("cpu")) if operator.error_inputs_func else []
        for error in entry.chance.sample(errors, min(len(errors), cap * 8)):
            add(entry.run_once, error.sample_input, entry.forms[0], "an error input")
    return records


if __name__ == "__main__":
    torch.set_num_threads(1)
    sys.exit(tally.main(__doc__, list(OPERATORS), run_operator, DEFAULT_CAP))
