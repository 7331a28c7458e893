"""Operators that change a kernel's structure and not its result. They work on any source that is plain enough."""

import abc
import itertools
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import libcst as cst
import libcst.matchers as m

from maxagent.evolve.mutations.base import Mutation, Operator
from maxagent.runs import Candidate

_ROOMY_VMEM_BYTES = "56 * 2**20"  # Every TPU since v5e has more than this.

Replacements = dict[cst.CSTNode, cst.CSTNode]


@dataclass(frozen=True)
class Edit:
    """One way to rewrite a kernel: the nodes to replace, and the note for its child."""

    replacements: Replacements
    note: str


class Rewrite(abc.ABC):
    """An operator that lists the edits that a source allows, and applies one of them at random."""

    name: str
    weight = 0.3

    @abc.abstractmethod
    def edits(self, module: cst.Module, parent: Candidate) -> Iterator[Edit]:
        """The possible edits of `module`, which is the parent's source."""

    def mutate(self, parent: Candidate, population: Sequence[Candidate], rng: random.Random) -> Mutation | None:
        try:
            module = cst.parse_module(parent.source)
        except cst.ParserSyntaxError:
            return None
        edits = list(self.edits(module, parent))
        if not edits:
            return None
        edit = rng.choice(edits)
        return Mutation(module.visit(_Replacer(edit.replacements)).code, edit.note)


class GridOrder(Rewrite):
    """Swap two parallel axes of a grid, which changes the operand that stays in VMEM from one step to the next."""

    name = "grid order"

    def edits(self, module: cst.Module, parent: Candidate) -> Iterator[Edit]:
        has_one_kernel = len(_calls(module, "pallas_call")) == 1
        scopes: Sequence[cst.CSTNode] = [module] if has_one_kernel else module.body
        for grid in filter(None, map(_read_grid, scopes)):
            semantics = [module.code_for_node(node).lower() for node in grid.semantics]
            parallel_axes = [axis for axis, word in enumerate(semantics) if "parallel" in word]
            for first, second in itertools.combinations(parallel_axes, 2):
                yield Edit(grid.swap(first, second), f"grid axes {first} and {second} swapped")


class Buffering(Rewrite):
    """Hold one block once and not twice. That frees VMEM, and costs little if the block seldom changes."""

    name = "buffering"

    def edits(self, module: cst.Module, parent: Candidate) -> Iterator[Edit]:
        if not _uses_most_vmem(parent):
            return
        for number, spec in enumerate(_calls(module, "BlockSpec"), 1):
            if isinstance(spec.func, cst.Attribute) and len(spec.args) == 2:
                pallas = module.code_for_node(spec.func.value)
                buffered = _with_keyword(spec, f"pipeline_mode={pallas}.Buffered(1)")
                yield Edit({spec: buffered}, f"BlockSpec {number} has one buffer")


class MoreVmem(Rewrite):
    """Lift the compiler's default limit, so that larger blocks can stay resident."""

    name = "more VMEM"
    weight = 1.0

    def edits(self, module: cst.Module, parent: Candidate) -> Iterator[Edit]:
        limited = [call for call in _calls(module, "CompilerParams") if not _keywords(call, "vmem_limit_bytes")]
        if limited and _uses_most_vmem(parent):
            raised = f"vmem_limit_bytes={_ROOMY_VMEM_BYTES}"
            yield Edit({call: _with_keyword(call, raised) for call in limited}, "the VMEM limit is raised")


REWRITES: tuple[Operator, ...] = (GridOrder(), Buffering(), MoreVmem())


@dataclass(frozen=True)
class _Grid:
    """The places in a kernel's source that depend on the order of its grid's axes."""

    sizes: list[cst.BaseExpression]
    semantics: list[cst.BaseExpression]
    index_map_parameters: list[list[cst.Name]]  # A list for each `BlockSpec`.
    axis_numbers: list[cst.Integer]  # The arguments of `program_id` and `num_programs`.

    def swap(self, first: int, second: int) -> Replacements:
        replacements: Replacements = {}
        per_axis: list[Sequence[cst.CSTNode]] = [self.sizes, *self.index_map_parameters]
        for axis, other in ((first, second), (second, first)):
            replacements |= {nodes[axis]: nodes[other] for nodes in per_axis}
            replacements |= {node: cst.Integer(str(other)) for node in self.axis_numbers if node.value == str(axis)}
        return replacements


def _read_grid(scope: cst.CSTNode) -> _Grid | None:
    """The one grid in `scope`, if everything that depends on its order is spelled out there."""
    sizes, semantics = _only_tuple(scope, "grid"), _only_tuple(scope, "dimension_semantics")
    if sizes is None or semantics is None or len(sizes) != len(semantics):
        return None
    parameters = []
    for index_map in (spec.args[1].value for spec in _calls(scope, "BlockSpec") if len(spec.args) > 1):
        if not isinstance(index_map, cst.Lambda) or len(index_map.params.params) < len(sizes):
            return None
        parameters.append([parameter.name for parameter in index_map.params.params])
    axis_numbers = []
    for axis in (call.args[0].value for call in _calls(scope, "program_id", "num_programs") if call.args):
        if not isinstance(axis, cst.Integer):
            return None
        axis_numbers.append(axis)
    return _Grid(sizes, semantics, parameters, axis_numbers)


def _only_tuple(scope: cst.CSTNode, keyword: str) -> list[cst.BaseExpression] | None:
    """The elements of a keyword's value, if it is passed once in `scope`, and as a tuple."""
    match _keywords(scope, keyword):
        case [cst.Tuple() as value]:
            return [element.value for element in value.elements]
    return None


def _calls(tree: cst.CSTNode, *names: str) -> list[cst.Call]:
    """The calls of functions with these names, whether or not a module's name comes first."""
    name = m.Name(m.MatchIfTrue(lambda value: value in names))
    return [cst.ensure_type(node, cst.Call) for node in m.findall(tree, m.Call(func=name | m.Attribute(attr=name)))]


def _keywords(tree: cst.CSTNode, name: str) -> list[cst.BaseExpression]:
    """The values that are passed for a keyword."""
    return [cst.ensure_type(node, cst.Arg).value for node in m.findall(tree, m.Arg(keyword=m.Name(name)))]


def _with_keyword(call: cst.Call, text: str) -> cst.Call:
    """The call with one more argument, which gets a line of its own if the others have theirs."""
    added = cst.ensure_type(cst.parse_expression(f"f({text})"), cst.Call).args[0]
    arguments = list(call.args)
    if len(arguments) > 1:  # A comma holds the white space that follows it.
        added = added.with_changes(comma=arguments[-1].comma)
        arguments[-1] = arguments[-1].with_changes(comma=arguments[-2].comma)
    return call.with_changes(args=[*arguments, added])


def _uses_most_vmem(parent: Candidate) -> bool:
    diagnosis = parent.result.get("diagnosis", {})
    used, limit = diagnosis.get("vmem_bytes") or 0, diagnosis.get("vmem_limit_bytes") or 0
    return 2 * used > limit


class _Replacer(cst.CSTTransformer):
    """Applies an edit's replacements."""

    def __init__(self, replacements: Replacements) -> None:
        self._replacements = replacements

    def on_leave(self, original_node: cst.CSTNodeT, updated_node: cst.CSTNodeT) -> cst.CSTNodeT:
        return self._replacements.get(original_node, updated_node)  # type: ignore[return-value]
