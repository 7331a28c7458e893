"""What every rule works with: the analysis of one file, and the means to rewrite any part of it."""

import ast
import functools
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import libcst as cst

from maxagent.migration.protocol import observation as tag
from maxagent.migration.rewrite.aliasing.planner import Planner
from maxagent.migration.rewrite.analysis.overflow import Overflow
from maxagent.migration.rewrite.analysis.project import Project
from maxagent.migration.rewrite.analysis.randomness import Randomness
from maxagent.migration.rewrite.analysis.scopes import Scope, SourceFile
from maxagent.migration.rewrite.analysis.steps import StepFinder
from maxagent.migration.rewrite.analysis.values import Values
from maxagent.migration.rewrite.engine.templates import ATOM, binding_power, bracketed, power_needed
from maxagent.migration.support_library import SUPPORT_MODULE

Node = TypeVar("Node", bound=cst.CSTNode)
# Returns the node's replacement, which for an expression may be code, or None to rewrite only what is inside it.
Handler = Callable[["Context", Any], cst.CSTNode | str | None]

_PRINTER = cst.Module([])


@dataclass(frozen=True)
class Gap:
    """Something that was left untranslated. `function` and `cls` are what it lies in, if anything."""

    file: str
    line: int
    reason: str
    cls: str | None
    function: str | None


def code_of(node: cst.CSTNode) -> str:
    return _PRINTER.code_for_node(node)


class Context(cst.CSTTransformer):
    """Handlers see original nodes, from the top down, and ask for the parts that they keep."""

    def __init__(
        self,
        project: Project,
        file: SourceFile,
        values: Values,
        randomness: Randomness,
        aliasing: Planner,
        overflow: Overflow,
        handlers: Mapping[type, Handler],
    ) -> None:
        self.project, self.file, self.values, self.randomness = project, file, values, randomness
        self.aliasing, self.overflow = aliasing, overflow
        self.gaps: list[Gap] = []
        self.marked: set[Gap] = set()  # Those that already have a comment in the new code.
        self.outer_names: dict[Scope, set[str]] = defaultdict(set)  # Those that each function has come to assign.
        self.needs_all_layers = False
        self.steps = StepFinder(project, file, values, functools.partial(aliasing.names_changed_under, file)).steps
        is_taken = any("support" in scope.bindings for scope in file.scopes.values())
        self.support = SUPPORT_MODULE if is_taken else "support"
        self._handlers = handlers
        self._replaced: set[cst.CSTNode] = set()
        self._descending: set[cst.CSTNode] = set()
        self._results: dict[cst.CSTNode, cst.CSTNode] = {}

    def on_visit(self, node: cst.CSTNode) -> bool:
        if node in self._descending:
            return True
        handler = self._handlers.get(type(node))
        if handler and node not in self._results and (result := handler(self, node)) is not None:
            self._results[node] = self._expression(result, node) if isinstance(result, str) else result
        is_trivia = isinstance(node, cst.BaseParenthesizableWhitespace | cst.EmptyLine | cst.TrailingWhitespace)
        return node not in self._results and not is_trivia

    def on_leave(self, original_node: Any, updated_node: Any) -> Any:
        return self._results.get(original_node, updated_node)

    def on_visit_attribute(self, node: cst.CSTNode, attribute: str) -> None:
        """Overridden, like its twin, to skip libcst's costly look-up of hooks that we do not have."""

    def on_leave_attribute(self, original_node: cst.CSTNode, attribute: str) -> None:
        pass

    def rewrite(self, node: Node) -> Node:
        result: Any = node.visit(self)
        self._results[node] = result
        return result

    def replace(self, node: cst.BaseExpression, code: str) -> None:
        """From now on `node` is rewritten as `code`, which gives no variable."""
        self._replaced.add(node)
        self._results[node] = self._expression(code, node)

    def descend(self, node: Node) -> Node:
        """`node` with its children rewritten."""
        self._descending.add(node)
        try:
            return node.visit(self)  # type: ignore[return-value]
        finally:
            self._descending.discard(node)

    def code(self, node: cst.CSTNode) -> str:
        return code_of(self.rewrite(node))

    def array(self, node: cst.BaseExpression) -> str:
        """Its code, for where an array is needed: a variable is read, since not all of JAX accepts one."""
        return code_of(self.array_node(node))

    def array_node(self, node: cst.BaseExpression) -> cst.BaseExpression:
        tags, rewritten = self.values.of(node), self.rewrite(node)
        if isinstance(node, cst.List | cst.Tuple) and isinstance(rewritten, cst.List | cst.Tuple):
            pairs = zip(node.elements, rewritten.elements, strict=True)
            return rewritten.with_changes(
                elements=[new.with_changes(value=self.array_node(old.value)) for old, new in pairs]
            )
        if node in self._replaced:
            return rewritten
        code = code_of(rewritten)
        if tag.VARIABLE not in tags or code.endswith("[...]") or code.startswith("jax.lax.stop_gradient("):
            return rewritten
        if tag.NONE in tags and self.values.observed(node):
            return rewritten
        return cst.Subscript(self._parse(bracketed(code)), [cst.SubscriptElement(cst.Index(cst.Ellipsis()))])

    def torch_name(self, node: cst.CSTNode) -> str | None:
        return self.project.torch_name(self.file, node)

    def parent(self, node: cst.CSTNode) -> cst.CSTNode:
        return self.file.parents[node]

    def stream(self, node: cst.CSTNode) -> str:
        """The code for the random stream that is at hand there."""
        function = self.file.scope_of[node].outermost_function
        if isinstance(function.node, cst.Lambda):
            return f"{self.support}.make_rngs()"
        return f"{function.self_name}.rngs" if self.randomness.is_stored_for(function) else "rngs"

    def note_gap(self, node: cst.CSTNode, reason: str) -> None:
        scope = self.file.scope_of[node]
        owner = scope if scope.is_class else scope.owner
        function = scope.outermost_function.name if scope.is_function else None
        self.gaps.append(
            Gap(self.file.path, self.file.position(node)[0], reason, owner.name if owner else None, function)
        )

    def untranslated(self, node: cst.CSTNode, what: str) -> str:
        """Code for a stand-in that raises when it is used."""
        self.note_gap(node, f"no rule translates {what}")
        in_f_string = any(
            isinstance(one, cst.FormattedString) and "'" in one.quote for one in self.file.ancestors(node)
        )
        return f'{self.support}.Untranslated("{what}")' if in_f_string else f"{self.support}.Untranslated({what!r})"

    def _parse(self, code: str) -> cst.BaseExpression:
        """Inside brackets, where line breaks are allowed."""
        parsed = cst.parse_expression(f"({code})")
        return parsed.with_changes(lpar=parsed.lpar[1:], rpar=parsed.rpar[:-1])

    def _expression(self, code: str, original: Any) -> cst.BaseExpression:
        string = next((one for one in self.file.ancestors(original) if isinstance(one, cst.FormattedString)), None)
        if string is not None and string.quote == "'":
            code = code.replace("'", '"')
        parsed = self._parse(code)
        if original.lpar:
            return parsed if parsed.lpar else parsed.with_changes(lpar=original.lpar, rpar=original.rpar)
        gained_break = "\n" in code and not _stands_alone(code) and _stands_alone(code_of(original))
        if gained_break or binding_power(code) < self._power_needed(original):
            return parsed.with_changes(lpar=[cst.LeftParen()], rpar=[cst.RightParen()])
        return parsed

    def _power_needed(self, node: cst.CSTNode) -> int:
        match parent := self.parent(node):
            case cst.Attribute() | cst.Subscript() | cst.Call():
                # A rule that takes the receiver elsewhere brackets it as its own template needs.
                call = self.parent(parent)
                is_ruled = isinstance(call, cst.Call) and call.func is parent and self.values.is_tensor_method(call)
                return 1 if is_ruled else ATOM
            case cst.BinaryOperation(operator=operator):
                shape: Any = ast.parse(f"a {code_of(type(operator)())} b", mode="eval").body
                return power_needed(shape, shape.left if node is parent.left else shape.right)
            case cst.UnaryOperation():
                return 13
            case cst.Comparison() | cst.ComparisonTarget() | cst.StarredElement():
                return 7
            case cst.BooleanOperation() | cst.IfExp() | cst.CompFor() | cst.CompIf() | cst.FormattedStringExpression():
                return 5
        return 1


def _stands_alone(code: str) -> bool:
    try:
        ast.parse(code, mode="eval")
    except SyntaxError:
        return False
    return True
