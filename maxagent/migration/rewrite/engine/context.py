"""What every handler works with: the analysis of one file, and the means to rewrite any part of it."""

import ast
import functools
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import libcst as cst

from maxagent.migration.protocol import observation as tag
from maxagent.migration.rewrite.aliasing.planner import WritePlanner
from maxagent.migration.rewrite.analysis.decoding_loops import DecodingLoops
from maxagent.migration.rewrite.analysis.integers.regions import Int64Regions
from maxagent.migration.rewrite.analysis.project import Project
from maxagent.migration.rewrite.analysis.randomness import Randomness
from maxagent.migration.rewrite.analysis.scopes import Scope, SourceFile
from maxagent.migration.rewrite.analysis.syntax import code_of
from maxagent.migration.rewrite.analysis.training_steps import TrainingStepFinder
from maxagent.migration.rewrite.analysis.values import Values
from maxagent.migration.rewrite.engine.precedence import Precedence, bracketed, precedence_needed, precedence_of
from maxagent.migration.support_library import SUPPORT_MODULE

Node = TypeVar("Node", bound=cst.CSTNode)
# A handler returns the node's replacement, which for an expression may be code, or None to rewrite only its children.
Handler = Callable[["Context", Any], cst.CSTNode | str | None]


@dataclass(frozen=True)
class Gap:
    """Something that was left untranslated, or that the user must check, at a line of the original.

    `cls` and `function` name the class and the function that it lies in, if any.
    """

    file: str
    line: int
    reason: str
    cls: str | None
    function: str | None


@dataclass(frozen=True)
class ProjectAnalysis:
    """All that is worked out about a project before its first file is rewritten."""

    project: Project
    values: Mapping[SourceFile, Values]
    int64: Mapping[SourceFile, Int64Regions]
    randomness: Randomness
    writes: WritePlanner
    decoding: DecodingLoops
    autocast_devices: frozenset[str]  # Those for which the project may switch autocast on.


class Context(cst.CSTTransformer):
    """The rewrite of one file. It walks the tree, and calls the handler for each type of node that has one.

    Handlers are given original nodes, from the top down, since the analysis knows only those. They ask for the parts
    that they keep with `rewrite`, `code` or `array`, and each node is rewritten only once.
    """

    def __init__(self, analysis: ProjectAnalysis, file: SourceFile, handlers: Mapping[type, Handler]) -> None:
        self.file = file
        self.project = analysis.project
        self.values = analysis.values[file]
        self.int64 = analysis.int64[file]
        self.overflow = self.int64.overflow
        self.randomness = analysis.randomness
        self.writes = analysis.writes
        self.decoding = analysis.decoding
        self.aliases = analysis.writes.aliases
        self.autocast_devices = analysis.autocast_devices
        changed_in_place = functools.partial(self.writes.names_changed_under, file)
        self.training_steps = TrainingStepFinder(self.project, file, self.values, changed_in_place).steps
        is_taken = any("support" in scope.bindings for scope in file.scopes.values())
        self.support = SUPPORT_MODULE if is_taken else "support"  # The new code's name for the support library.

        # What the handlers record as they go.
        self.gaps: list[Gap] = []
        self.marked: set[Gap] = set()  # The gaps that already have a comment in the new code.
        self.outer_names: dict[Scope, set[str]] = defaultdict(
            set
        )  # By function, those that need `nonlocal` or `global`.
        self.widened: set[cst.CSTNode] = set()  # The operands whose new code converts them to int64.
        self.needs_all_layers = False  # The file passes `nn` itself around, so any layer may be looked up.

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
        """Do nothing, and so skip libcst's costly look-up of hooks that this class does not have."""

    def on_leave_attribute(self, original_node: cst.CSTNode, attribute: str) -> None:
        """Do nothing, for the same reason."""

    def rewrite(self, node: Node) -> Node:
        """Return the node's replacement."""
        result: Any = node.visit(self)
        self._results[node] = result
        return result

    def replace(self, node: cst.BaseExpression, code: str) -> None:
        """Make `code`, which must not give a variable, the replacement of `node` from now on."""
        self._replaced.add(node)
        self._results[node] = self._expression(code, node)

    def descend(self, node: Node) -> Node:
        """Return the node with its children rewritten, without calling its own handler."""
        self._descending.add(node)
        try:
            return node.visit(self)  # type: ignore[return-value]
        finally:
            self._descending.discard(node)

    def code(self, node: cst.CSTNode) -> str:
        """Return the code of the node's replacement."""
        return code_of(self.rewrite(node))

    def array(self, node: cst.BaseExpression) -> str:
        """Return the node's new code for where an array is needed.

        A variable is read with `[...]`, since not all of JAX accepts one.
        """
        return code_of(self.array_node(node))

    def array_node(self, node: cst.BaseExpression) -> cst.BaseExpression:
        """Return the same as `array`, as a node."""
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
        """Return the code for the random stream that is at hand at this node."""
        function = self.file.scope_of[node].outermost_function
        if isinstance(function.node, cst.Lambda):
            return f"{self.support}.make_rngs()"
        return f"{function.self_name}.rngs" if self.randomness.is_stored_for(function) else "rngs"

    def note_gap(self, node: cst.CSTNode, reason: str) -> None:
        """Report something that the user must look at. Its statement gets a `TODO(migration)` comment."""
        scope = self.file.scope_of[node]
        owner = scope if scope.is_class else scope.owner
        function = scope.outermost_function.name if scope.is_function else None
        line = self.file.position(node)[0]
        self.gaps.append(Gap(self.file.path, line, reason, owner.name if owner else None, function))

    def untranslated(self, node: cst.CSTNode, what: str) -> str:
        """Report that `what` has no translation, and return the code of a stand-in that raises when it is used."""
        self.note_gap(node, f"no rule translates {what}")
        if any("'" in string.quote for string in self._f_strings_around(node)):
            return f'{self.support}.Untranslated("{what}")'
        return f"{self.support}.Untranslated({what!r})"

    def _f_strings_around(self, node: cst.CSTNode) -> list[cst.FormattedString]:
        """Return the f-strings that the node lies in, innermost first. New code must not use their quotes."""
        return [ancestor for ancestor in self.file.ancestors(node) if isinstance(ancestor, cst.FormattedString)]

    def _parse(self, code: str) -> cst.BaseExpression:
        """Parse an expression as if inside brackets, where line breaks are allowed."""
        parsed = cst.parse_expression(f"({code})")
        return parsed.with_changes(lpar=parsed.lpar[1:], rpar=parsed.rpar[:-1])

    def _expression(self, code: str, original: Any) -> cst.BaseExpression:
        """Parse the code that replaces `original`, with the brackets and quotes that its place needs."""
        strings = self._f_strings_around(original)
        if strings and strings[0].quote == "'":
            code = code.replace("'", '"')
        parsed = self._parse(code)
        if original.lpar:
            return parsed if parsed.lpar else parsed.with_changes(lpar=original.lpar, rpar=original.rpar)
        gained_break = "\n" in code and not _stands_alone(code) and _stands_alone(code_of(original))
        if gained_break or precedence_of(code) < self._precedence_needed(original):
            return parsed.with_changes(lpar=[cst.LeftParen()], rpar=[cst.RightParen()])
        return parsed

    def _precedence_needed(self, node: cst.CSTNode) -> Precedence:
        """Return the least precedence with which code can take this node's place without brackets."""
        match parent := self.parent(node):
            case cst.Attribute() | cst.Subscript() | cst.Call():
                # A rule that takes the receiver elsewhere brackets it as its own template needs.
                call = self.parent(parent)
                is_ruled = isinstance(call, cst.Call) and call.func is parent and self.values.is_tensor_method(call)
                return Precedence.LAMBDA if is_ruled else Precedence.ATOM
            case cst.BinaryOperation(operator=operator):
                shape: Any = ast.parse(f"a {code_of(type(operator)())} b", mode="eval").body
                return precedence_needed(shape, shape.left if node is parent.left else shape.right)
            case cst.UnaryOperation():
                return Precedence.UNARY
            case cst.Comparison() | cst.ComparisonTarget() | cst.StarredElement():
                return Precedence.BIT_OR
            case cst.BooleanOperation() | cst.IfExp() | cst.CompFor() | cst.CompIf() | cst.FormattedStringExpression():
                return Precedence.NOT
        return Precedence.LAMBDA


def _stands_alone(code: str) -> bool:
    """Return whether the code parses without brackets around it."""
    try:
        ast.parse(code, mode="eval")
    except SyntaxError:
        return False
    return True
