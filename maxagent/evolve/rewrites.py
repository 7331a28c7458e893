"""Operators that change a kernel's structure and not its result. They work on any source that is plain enough."""

import itertools
import random
from collections.abc import Iterator, Sequence

import libcst as cst
import libcst.matchers as m

from maxagent.evolve.operators import Mutation
from maxagent.runs import Candidate

_ROOMY_VMEM_BYTES = "56 * 2**20"  # Every TPU since v5e has more than this.


def _is_call_of(*names: str) -> m.Call:
    return m.Call(func=m.OneOf(*(m.Name(name) | m.Attribute(attr=m.Name(name)) for name in names)))


def _calls(tree: cst.CSTNode, *names: str) -> list[cst.Call]:
    return [cst.ensure_type(one, cst.Call) for one in m.findall(tree, _is_call_of(*names))]


def _keywords(tree: cst.CSTNode, name: str) -> list[cst.BaseExpression]:
    return [cst.ensure_type(one, cst.Arg).value for one in m.findall(tree, m.Arg(keyword=m.Name(name)))]


def _with_keyword(call: cst.Call, text: str) -> cst.Call:
    """On a line of its own, if the other arguments have theirs."""
    added, arguments = cst.ensure_type(cst.parse_expression(f"f({text})"), cst.Call).args[0], list(call.args)
    if len(arguments) > 1:
        added, arguments[-1] = (
            added.with_changes(comma=arguments[-1].comma),
            arguments[-1].with_changes(comma=arguments[-2].comma),
        )
    return call.with_changes(args=[*arguments, added])


def _uses_most_vmem(parent: Candidate) -> bool:
    used, limit = (parent.result.get("diagnosis", {}).get(key) or 0 for key in ("vmem_bytes", "vmem_limit_bytes"))
    return 2 * used > limit


class _Replacing(cst.CSTTransformer):
    def __init__(self, replacements: dict[cst.CSTNode, cst.CSTNode]) -> None:
        self._replacements = replacements

    def on_leave(self, original_node: cst.CSTNodeT, updated_node: cst.CSTNodeT) -> cst.CSTNodeT:
        return self._replacements.get(original_node, updated_node)  # type: ignore[return-value]


Edit = tuple[dict[cst.CSTNode, cst.CSTNode], str]


class _Rewrite:
    name: str
    weight = 0.3

    def mutate(self, parent: Candidate, population: Sequence[Candidate], rng: random.Random) -> Mutation | None:
        try:
            module = cst.parse_module(parent.source)
        except cst.ParserSyntaxError:
            return None
        if not (edits := list(self.edits(module, parent))):
            return None
        replacements, note = rng.choice(edits)
        return Mutation(module.visit(_Replacing(replacements)).code, note)

    def edits(self, module: cst.Module, parent: Candidate) -> Iterator[Edit]:
        raise NotImplementedError


class GridOrder(_Rewrite):
    """Swap two parallel axes of a grid, which changes the operand that stays in VMEM from one step to the next."""

    name = "grid order"

    def edits(self, module: cst.Module, parent: Candidate) -> Iterator[Edit]:
        has_one_kernel = len(_calls(module, "pallas_call")) == 1
        for scope in [module] if has_one_kernel else module.body:
            grids, semantics = _keywords(scope, "grid"), _keywords(scope, "dimension_semantics")
            if (
                len(grids) != 1
                or len(semantics) != 1
                or not all(isinstance(one, cst.Tuple) for one in grids + semantics)
            ):
                continue
            sizes, kinds = (
                [one.value for one in cst.ensure_type(row[0], cst.Tuple).elements] for row in (grids, semantics)
            )
            maps = [one.value for spec in _calls(scope, "BlockSpec") for one in spec.args[1:2]]
            queries = [call.args[0].value for call in _calls(scope, "program_id", "num_programs") if call.args]
            parameters = [
                [one.name for one in function.params.params] for function in maps if isinstance(function, cst.Lambda)
            ]
            is_plain = len(parameters) == len(maps) and all(len(names) >= len(sizes) for names in parameters)
            if not is_plain or len(kinds) != len(sizes) or not all(isinstance(one, cst.Integer) for one in queries):
                continue
            rows: list[Sequence[cst.CSTNode]] = [sizes, *parameters]
            parallel = [axis for axis, kind in enumerate(kinds) if "parallel" in module.code_for_node(kind).lower()]
            for pair in itertools.combinations(parallel, 2):
                edit: dict[cst.CSTNode, cst.CSTNode] = {}
                for this, other in (pair, pair[::-1]):
                    edit |= {row[this]: row[other] for row in rows}
                    edit |= {one: cst.Integer(str(other)) for one in queries if module.code_for_node(one) == str(this)}
                yield edit, "grid axes {} and {} swapped".format(*pair)


class Buffering(_Rewrite):
    """Hold one block once and not twice. That frees VMEM, and costs little if the block seldom changes."""

    name = "buffering"

    def edits(self, module: cst.Module, parent: Candidate) -> Iterator[Edit]:
        for number, spec in enumerate(_calls(module, "BlockSpec") if _uses_most_vmem(parent) else (), 1):
            if isinstance(spec.func, cst.Attribute) and len(spec.args) == 2:
                pallas = module.code_for_node(spec.func.value)
                yield (
                    {spec: _with_keyword(spec, f"pipeline_mode={pallas}.Buffered(1)")},
                    f"BlockSpec {number} has one buffer",
                )


class MoreVmem(_Rewrite):
    """Lift the compiler's default limit, so that larger blocks can stay resident."""

    name, weight = "more VMEM", 1.0

    def edits(self, module: cst.Module, parent: Candidate) -> Iterator[Edit]:
        limited = [call for call in _calls(module, "CompilerParams") if not _keywords(call, "vmem_limit_bytes")]
        if limited and _uses_most_vmem(parent):
            raised = f"vmem_limit_bytes={_ROOMY_VMEM_BYTES}"
            yield {call: _with_keyword(call, raised) for call in limited}, "the VMEM limit is raised"


REWRITES = (GridOrder(), Buffering(), MoreVmem())
