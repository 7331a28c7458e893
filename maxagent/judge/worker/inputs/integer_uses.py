"""What a reference does with each integer input, from which follow the other values that the input may take."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from maxagent.judge.worker.jaxpr import jaxprs
from maxagent.judge.worker.jaxpr.dataflow import Dataflow

_ORDERINGS = ("lt", "le", "gt", "ge")
_READS = ("gather", "dynamic_slice")
_MOVES = frozenset("broadcast_in_dim reshape squeeze transpose slice rev copy convert_element_type split".split())
_MOVES |= {"concatenate", "pad", "stack", "unstack", "select_n", "stop_gradient"}


@dataclass
class IntegerUse:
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
    def is_index(self) -> bool:
        return self.is_gathered or self.is_accumulated or self.is_window_start or self.must_be_unique


@dataclass(frozen=True)
class _Integers:
    """What is known of a value. `top` is the largest element of one that depends on no input."""

    sources: frozenset[int] = frozenset()
    is_unchanged: bool = False  # Its elements are the input's own.
    is_summed: bool = False
    is_one_less: bool = False  # Than the input's own elements, as the last position of a sequence is.
    top: int | None = None
    is_literal: bool = False


class _Access(NamedTuple):
    """An index, how many values it may take at least, and whether more than one element is taken from there on."""

    start: _Integers
    room: int
    is_window: bool


def integer_uses(jaxpr: Jaxpr) -> dict[int, IntegerUse]:
    """By the position of each input that holds integers or booleans."""
    flow = _IntegerFlow({index: IntegerUse() for index, one in enumerate(jaxpr.invars) if jaxprs.is_integral(one)})
    own = {index: _Integers(frozenset({index}), is_unchanged=True) for index in flow.uses}
    flow.run(jaxpr, [own.get(index, _Integers()) for index in range(len(jaxpr.invars))])
    return flow.uses


class _IntegerFlow(Dataflow[_Integers]):
    def __init__(self, uses: dict[int, IntegerUse]) -> None:
        self.uses = uses

    def of_constant(self, variable: Any) -> _Integers:
        if isinstance(variable, Literal) and jaxprs.is_integral(variable) and np.ndim(variable.val) == 0:
            return _Integers(top=int(variable.val), is_literal=True)
        return _Integers()

    def merged(self, facts: Sequence[_Integers]) -> _Integers:
        sources = frozenset().union(*(fact.sources for fact in facts))
        return _Integers(
            sources,
            is_unchanged=any(fact.is_unchanged for fact in facts),
            is_summed=any(fact.is_summed for fact in facts),
            is_one_less=any(fact.is_one_less for fact in facts),
        )

    def enters(self, equation: JaxprEqn) -> bool:
        return super().enters(equation) and not _is_search(equation)

    def of_result(self, equation: JaxprEqn, operands: list[_Integers]) -> _Integers:
        name = equation.primitive.name
        if name == "iota":
            return _Integers(top=equation.params["shape"][equation.params["dimension"]] - 1)
        if name in ("gather", "dynamic_slice", "dynamic_update_slice") or name.startswith("scatter"):
            return self._index(equation, operands)
        whole = self.merged(operands[1:] if name == "select_n" else operands)
        if not whole.sources:
            return _constant_result(name, operands)
        for index in whole.sources:
            self.uses[index].partners |= whole.sources - {index}
        if name in (*_ORDERINGS, "eq", "ne") or _is_search(equation):
            self._compare(equation, operands[0], operands[1], is_first=True)
            self._compare(equation, operands[1], operands[0], is_first=False)
            return _Integers()
        if name == "sort" and not operands[-1].sources:  # An argsort is a permutation, whatever the keys are.
            for use in self._uses_of(whole):
                use.is_matched = True
            return _Integers()
        for use in self._uses_of(whole):
            use.is_opaque |= bool(jaxprs.inner_jaxprs(equation))
            use.is_tested |= equation.params.get("new_dtype") == np.bool_
            use.is_totalled |= whole.is_unchanged and (name == "ragged_dot_general" or _sums(equation, operands))
            if name == "ragged_dot_general" and operands[2].sources:
                use.is_partition |= whole.is_unchanged
                use.is_difference |= not whole.is_unchanged
        if name in _MOVES:  # Lengths may be compared as floats.
            return whole
        if not equation.outvars or not jaxprs.is_integral(equation.outvars[0]):
            return _Integers()
        subtracts_one = name == "sub" and operands[0].is_unchanged and operands[1].is_literal and operands[1].top == 1
        is_summed = whole.is_summed or _sums(equation, operands)
        return _Integers(whole.sources, is_summed=is_summed, is_one_less=subtracts_one)

    def _uses_of(self, fact: _Integers) -> list[IntegerUse]:
        return [self.uses[index] for index in fact.sources]

    def _compare(self, equation: JaxprEqn, own: _Integers, other: _Integers, *, is_first: bool) -> None:
        name = equation.primitive.name
        for use in self._uses_of(own):
            if other.is_literal:
                if own.is_unchanged and is_first:
                    _note_test(use, name, other.top)
                continue
            if own.is_summed:
                use.is_partition = True
            elif name in ("eq", "ne"):
                use.is_matched = True
            elif own.sources == other.sources and len(_shape(equation.outvars[0])) > 1:
                use.is_opaque = True  # Such as positions, whose order a kernel may rely on.
            else:
                use.is_bound = True
            if own.is_unchanged and other.top is not None:
                use.extents.add(other.top + 1)
            if not own.is_summed and other.top is not None and name in _ORDERINGS:
                use.capacities.add(other.top + 1)

    def _index(self, equation: JaxprEqn, operands: list[_Integers]) -> _Integers:
        name = equation.primitive.name
        overwrites = name in ("scatter", "dynamic_update_slice")
        for index, room, is_window in _accesses(equation, operands):
            for use in self._uses_of(index):
                use.is_partition |= index.is_summed
                use.is_last |= index.is_one_less
                use.is_window_start |= is_window
                use.is_gathered |= name in _READS
                use.is_accumulated |= name not in _READS and not overwrites
                use.must_be_unique |= overwrites or bool(equation.params.get("unique_indices"))
                use.is_computed_index |= not index.is_unchanged
                if index.is_unchanged:
                    use.extents.add(room)
                elif name in _READS and not is_window:
                    use.capacities.add(room)
        if name in _READS:
            return self.merged(operands[:1])
        return self.merged([operands[0], operands[1 if name == "dynamic_update_slice" else 2]])


def _shape(variable: Any) -> tuple[int, ...]:
    return tuple(variable.aval.shape)


def _sums(equation: JaxprEqn, operands: list[_Integers]) -> bool:
    """In one operation, or as a running total to which a loop adds one element after another."""
    if equation.primitive.name != "add":
        return equation.primitive.name in ("cumsum", "reduce_sum")
    left, right = operands
    return (
        left.sources == right.sources and (left.is_unchanged or right.is_unchanged) and not _shape(equation.outvars[0])
    )


def _is_search(equation: JaxprEqn) -> bool:
    return "searchsorted" in (equation.primitive.name, equation.params.get("name"))


def _note_test(use: IntegerUse, name: str, literal: int | None) -> None:
    """JAX itself tests every index with `< 0`, so that says nothing."""
    use.is_tested |= name in ("eq", "ne", "gt") and literal in (0, 1)
    if name in ("eq", "ne") and literal is not None:
        use.sentinels.add(literal)
        use.is_matched |= len(use.sentinels) > 1  # A loop in Python looks for each value in turn.
    elif name == "ge" and literal == 0:
        use.sentinels.add(-1)


def _constant_result(name: str, operands: list[_Integers]) -> _Integers:
    if name in _MOVES and len(operands) == 1:
        return operands[0]
    tops = [fact.top for fact in operands if fact.top is not None and fact.top >= 0]
    if name in ("add", "mul") and len(tops) == 2:
        top = tops[0] + tops[1] if name == "add" else tops[0] * tops[1]
        return _Integers(top=top, is_literal=all(fact.is_literal for fact in operands))
    return _Integers()


def _accesses(equation: JaxprEqn, operands: list[_Integers]) -> list[_Access]:
    name, params, shape = equation.primitive.name, equation.params, _shape(equation.invars[0])
    if name.startswith("dynamic_"):
        sizes = params["slice_sizes"] if name in _READS else _shape(equation.invars[1])
        starts = operands[len(operands) - len(shape) :]
        return [_Access(start, shape[axis] - sizes[axis] + 1, sizes[axis] > 1) for axis, start in enumerate(starts)]
    numbers = params["dimension_numbers"]
    if name == "gather":
        axes, sizes = numbers.start_index_map, params["slice_sizes"]
    else:  # A window of updates is taken to be as long as its axis.
        axes = numbers.scatter_dims_to_operand_dims
        sizes = [1 if axis in numbers.inserted_window_dims else length for axis, length in enumerate(shape)]
    room = min((shape[axis] - sizes[axis] + 1 for axis in axes), default=1)
    return [_Access(operands[1], room, any(sizes[axis] > 1 for axis in axes))]
