"""What a reference does with each integer input, from which follow the other values that the input may take."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from maxagent.judge.worker.jaxpr import jaxprs
from maxagent.judge.worker.jaxpr.dataflow import Dataflow

_ORDERINGS = ("lt", "le", "gt", "ge")
_EQUALITIES = ("eq", "ne")
_READS = ("gather", "dynamic_slice")
_OVERWRITES = ("scatter", "dynamic_update_slice")
# The operations that rearrange elements, and change none.
_MOVES = frozenset(
    "broadcast_in_dim reshape squeeze transpose slice rev copy convert_element_type split "
    "concatenate pad stack unstack select_n stop_gradient".split()
)


@dataclass
class IntegerUse:
    """All that the reference does with one integer input. In the comments, "it" is that input."""

    is_bound: bool = False  # Positions are compared with it, as with a length.
    is_last: bool = False  # The element just before it is taken, as with a length too.
    is_partition: bool = False  # It gives the sizes of consecutive groups.
    is_difference: bool = False  # Such sizes are computed from it, as from offsets.
    is_totalled: bool = False  # Its own elements are added up, so they are no offsets even if they ascend from zero.
    is_tested: bool = False  # It is taken for true or false.
    is_gathered: bool = False
    is_matched: bool = False  # It is tested for equality with other arrays, as labels are, or sorted by.
    is_accumulated: bool = False  # Updates are summed at it, so the reference provides for repeats.
    is_window_start: bool = False  # A slice of a fixed size starts at it, and XLA would move one that does not fit.
    must_be_unique: bool = False
    is_computed_index: bool = False  # An index is computed from it, so a lower value may be out of range.
    is_opaque: bool = False  # It goes where it cannot be followed.
    partners: set[int] = field(default_factory=set)  # Other integer inputs that it is computed with.
    extents: set[int] = field(default_factory=set)  # How many positions it is compared with, or chooses from.
    capacities: set[int] = field(default_factory=set)  # The same for what is computed from it, such as a size.
    sentinels: set[int] = field(default_factory=set)  # Values that the reference looks for, such as a label to ignore.

    @property
    def is_size(self) -> bool:
        """Whether it says how much there is, as lengths, offsets and the sizes of groups do."""
        return self.is_bound or self.is_partition or self.is_difference

    @property
    def is_index(self) -> bool:
        """Whether an array is read or written at it."""
        return self.is_gathered or self.is_accumulated or self.is_window_start or self.must_be_unique


@dataclass(frozen=True)
class _Fact:
    """What is known about one value inside the reference."""

    sources: frozenset[int] = frozenset()  # The integer inputs that it is computed from.
    is_unchanged: bool = False  # Its elements are an input's own.
    is_summed: bool = False  # An input's elements were added up on the way to it.
    is_one_less: bool = False  # It is an input minus one, as the last position of a sequence is.
    maximum: int | None = None  # Its largest element, if it depends on no input.
    is_literal: bool = False


class _IndexOperand(NamedTuple):
    """The index of a gather, a scatter or a dynamic slice."""

    fact: _Fact
    extent: int  # How many values it may take, at least.
    is_window: bool  # Whether more than one element is taken from there on.


def integer_uses(jaxpr: Jaxpr) -> dict[int, IntegerUse]:
    """Return the use of each input that holds integers or booleans, by its position."""
    uses = {index: IntegerUse() for index, variable in enumerate(jaxpr.invars) if jaxprs.is_integral(variable)}
    arguments = [
        _Fact(frozenset({index}), is_unchanged=True) if index in uses else _Fact() for index in range(len(jaxpr.invars))
    ]
    _IntegerFlow(uses).run(jaxpr, arguments)
    return uses


class _IntegerFlow(Dataflow[_Fact]):
    """Follows the integer inputs through the reference, and notes in `uses` what is done with them."""

    def __init__(self, uses: dict[int, IntegerUse]) -> None:
        self._uses = uses

    def of_constant(self, variable: Any) -> _Fact:
        if isinstance(variable, Literal) and jaxprs.is_integral(variable) and np.ndim(variable.val) == 0:
            return _Fact(maximum=int(variable.val), is_literal=True)
        return _Fact()

    def merged(self, facts: Sequence[_Fact]) -> _Fact:
        return _Fact(
            sources=frozenset().union(*(fact.sources for fact in facts)),
            is_unchanged=any(fact.is_unchanged for fact in facts),
            is_summed=any(fact.is_summed for fact in facts),
            is_one_less=any(fact.is_one_less for fact in facts),
        )

    def enters(self, equation: JaxprEqn) -> bool:
        return super().enters(equation) and not _is_search(equation)

    def of_result(self, equation: JaxprEqn, operands: list[_Fact]) -> _Fact:
        name = equation.primitive.name
        if name == "iota":
            return _Fact(maximum=equation.params["shape"][equation.params["dimension"]] - 1)
        if name in (*_READS, *_OVERWRITES) or name.startswith("scatter"):
            self._note_indexing(equation, operands)
            return self.merged(_data_operands(name, operands))

        combined = self.merged(operands[1:] if name == "select_n" else operands)
        if not combined.sources:
            return _result_of_constants(name, operands)
        for index in combined.sources:
            self._uses[index].partners |= combined.sources - {index}

        if name in (*_ORDERINGS, *_EQUALITIES) or _is_search(equation):
            self._note_comparison(equation, operands[0], operands[1], is_left=True)
            self._note_comparison(equation, operands[1], operands[0], is_left=False)
            return _Fact()
        is_argsort = name == "sort" and not operands[-1].sources
        if is_argsort:  # It gives a permutation, whatever the keys are.
            for use in self._uses_of(combined):
                use.is_matched = True
            return _Fact()

        self._note_computation(equation, operands, combined)
        return _result_of_computation(equation, operands, combined)

    def _uses_of(self, fact: _Fact) -> list[IntegerUse]:
        return [self._uses[index] for index in fact.sources]

    def _note_computation(self, equation: JaxprEqn, operands: list[_Fact], combined: _Fact) -> None:
        is_ragged_dot = equation.primitive.name == "ragged_dot_general"
        gives_group_sizes = is_ragged_dot and bool(operands[2].sources)
        for use in self._uses_of(combined):
            if jaxprs.inner_jaxprs(equation):
                use.is_opaque = True
            if equation.params.get("new_dtype") == np.bool_:
                use.is_tested = True
            if combined.is_unchanged and (is_ragged_dot or _adds_up(equation, operands)):
                use.is_totalled = True
            if gives_group_sizes and combined.is_unchanged:
                use.is_partition = True
            elif gives_group_sizes:
                use.is_difference = True

    def _note_comparison(self, equation: JaxprEqn, own: _Fact, other: _Fact, *, is_left: bool) -> None:
        """Note, for the inputs behind `own`, that it is compared with `other`."""
        name = equation.primitive.name
        if other.is_literal:
            if own.is_unchanged and is_left:
                for use in self._uses_of(own):
                    _note_test_against_literal(use, name, other.maximum)
            return

        compares_own_elements = own.sources == other.sources and len(jaxprs.shape_of(equation.outvars[0])) > 1
        for use in self._uses_of(own):
            if own.is_summed:
                use.is_partition = True
            elif name in _EQUALITIES:
                use.is_matched = True
            elif compares_own_elements:  # They may be positions, whose order a kernel may rely on.
                use.is_opaque = True
            else:
                use.is_bound = True
            if other.maximum is not None and own.is_unchanged:
                use.extents.add(other.maximum + 1)
            if other.maximum is not None and not own.is_summed and name in _ORDERINGS:
                use.capacities.add(other.maximum + 1)

    def _note_indexing(self, equation: JaxprEqn, operands: list[_Fact]) -> None:
        reads, overwrites = equation.primitive.name in _READS, equation.primitive.name in _OVERWRITES
        promises_unique = bool(equation.params.get("unique_indices"))
        for index in _index_operands(equation, operands):
            for use in self._uses_of(index.fact):
                use.is_partition |= index.fact.is_summed
                use.is_last |= index.fact.is_one_less
                use.is_window_start |= index.is_window
                use.is_gathered |= reads
                use.is_accumulated |= not reads and not overwrites
                use.must_be_unique |= overwrites or promises_unique
                use.is_computed_index |= not index.fact.is_unchanged
                if index.fact.is_unchanged:
                    use.extents.add(index.extent)
                elif reads and not index.is_window:
                    use.capacities.add(index.extent)


def _note_test_against_literal(use: IntegerUse, comparison: str, literal: int | None) -> None:
    """Note a test such as `label != -100`. JAX itself tests every index with `< 0`, so that one says nothing."""
    if comparison in (*_EQUALITIES, "gt") and literal in (0, 1):
        use.is_tested = True
    if comparison in _EQUALITIES and literal is not None:
        use.sentinels.add(literal)
        if len(use.sentinels) > 1:  # A loop in Python looks for each value in turn.
            use.is_matched = True
    elif comparison == "ge" and literal == 0:
        use.sentinels.add(-1)


def _is_search(equation: JaxprEqn) -> bool:
    """Whether the equation is a `searchsorted`, which counts as one comparison of its two operands."""
    return "searchsorted" in (equation.primitive.name, equation.params.get("name"))


def _adds_up(equation: JaxprEqn, operands: list[_Fact]) -> bool:
    """Whether it sums an input's elements: at once, or as a running total to which a loop adds one after another."""
    if equation.primitive.name != "add":
        return equation.primitive.name in ("cumsum", "reduce_sum")
    left, right = operands
    is_scalar = not jaxprs.shape_of(equation.outvars[0])
    return is_scalar and left.sources == right.sources and (left.is_unchanged or right.is_unchanged)


def _result_of_computation(equation: JaxprEqn, operands: list[_Fact], combined: _Fact) -> _Fact:
    name = equation.primitive.name
    if name in _MOVES:  # This includes a conversion to floats, since lengths may be compared as floats.
        return combined
    if not equation.outvars or not jaxprs.is_integral(equation.outvars[0]):
        return _Fact()
    is_one_less = False
    if name == "sub":
        minuend, subtrahend = operands
        is_one_less = minuend.is_unchanged and subtrahend.is_literal and subtrahend.maximum == 1
    is_summed = combined.is_summed or _adds_up(equation, operands)
    return _Fact(combined.sources, is_summed=is_summed, is_one_less=is_one_less)


def _result_of_constants(name: str, operands: list[_Fact]) -> _Fact:
    """Track the maximum of a value that depends on no input, such as `block * 128 + arange(128)`."""
    if name in _MOVES and len(operands) == 1:
        return operands[0]
    maxima = [fact.maximum for fact in operands if fact.maximum is not None and fact.maximum >= 0]
    if name in ("add", "mul") and len(maxima) == 2:
        maximum = maxima[0] + maxima[1] if name == "add" else maxima[0] * maxima[1]
        return _Fact(maximum=maximum, is_literal=all(fact.is_literal for fact in operands))
    return _Fact()


def _data_operands(name: str, operands: list[_Fact]) -> list[_Fact]:
    """Return the operands of an indexing operation whose elements end up in its result."""
    if name in _READS:
        return operands[:1]
    updates = operands[1] if name == "dynamic_update_slice" else operands[2]
    return [operands[0], updates]


def _index_operands(equation: JaxprEqn, operands: list[_Fact]) -> list[_IndexOperand]:
    name, params = equation.primitive.name, equation.params
    shape = jaxprs.shape_of(equation.invars[0])
    if name.startswith("dynamic_"):  # Its last operands are a start for each axis.
        window = params["slice_sizes"] if name in _READS else jaxprs.shape_of(equation.invars[1])
        starts = operands[len(operands) - len(shape) :]
        return [
            _IndexOperand(start, extent=shape[axis] - window[axis] + 1, is_window=window[axis] > 1)
            for axis, start in enumerate(starts)
        ]

    numbers = params["dimension_numbers"]
    if name == "gather":
        axes, window = numbers.start_index_map, params["slice_sizes"]
    else:  # A scatter's window of updates is taken to be as long as its axis.
        axes = numbers.scatter_dims_to_operand_dims
        window = [1 if axis in numbers.inserted_window_dims else length for axis, length in enumerate(shape)]
    extent = min((shape[axis] - window[axis] + 1 for axis in axes), default=1)
    return [_IndexOperand(operands[1], extent, is_window=any(window[axis] > 1 for axis in axes))]
