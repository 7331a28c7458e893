"""For each `loss.backward()`, the statements before it that compute the loss from a model."""

import ast
import builtins
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import libcst as cst
import libcst.matchers as m

from maxagent.migration.effects import Effects, effects_of, in_turn
from maxagent.migration.protocol import observation as tag
from maxagent.migration.rewrite.analysis.project import Project
from maxagent.migration.rewrite.analysis.scopes import Scope, SourceFile
from maxagent.migration.rewrite.analysis.syntax import code_of, keyword_of
from maxagent.migration.rewrite.analysis.values import Values

_LEAVES_FUNCTION = m.Return() | m.Yield() | m.Await()
_BACKWARD = m.Attribute(attr=m.Name("backward"))
_NO_GRAD = ("torch.no_grad", "torch.inference_mode")


@dataclass
class TrainingStep:
    """A `loss.backward()`, and how the statements before it are rearranged for `value_and_grad`.

    JAX differentiates functions, so the forward pass moves into one.
    """

    call: cst.Call  # The call of `backward`.
    loss: cst.BaseExpression
    anchor: cst.BaseStatement  # The new function is defined and called in the place of this statement.
    forward: list[cst.BaseStatement]  # The statements that move into the function.
    postponed: list[cst.BaseStatement]  # Those that stood among them, and must now follow the call.
    repeated: list[cst.BaseStatement]  # The part of `forward` that an earlier step runs too.
    inputs: list[str]  # The function's parameters.
    outputs: list[str]  # The names that it assigns and that are read afterwards.
    unbound: dict[str, cst.CSTNode]  # Inputs that may not exist yet, each with the statement to define it before.
    suffix: str  # It keeps the names `compute_loss` and `grads` apart from others in the scope.
    caveats: list[str]  # The ways in which the new code may differ, for the user to read.


class _Level(NamedTuple):
    """A statement that lies around some node, with the statements before it in its block."""

    holder: cst.BaseStatement
    earlier: Sequence[cst.BaseStatement]


def _effects(node: cst.CSTNode) -> Effects:
    code = code_of(node)
    return effects_of(*ast.parse(code if isinstance(node, cst.BaseStatement) else f"({code})").body)


class TrainingStepFinder:
    """Finds the training steps of one file, and lists them in `steps` in the order of the source.

    `changed_in_place` gives the names that a statement changes through aliases or by the functions that it calls.
    """

    def __init__(
        self, project: Project, file: SourceFile, values: Values, changed_in_place: Callable[[cst.CSTNode], list[str]]
    ) -> None:
        self._project, self._file, self._values = project, file, values
        self._changed_in_place, self._effects = changed_in_place, functools.cache(self._find_effects)
        self.steps: list[TrainingStep] = []
        calls = [call for scope in file.scopes.values() for call in scope.calls if self._is_backward(call)]
        for call in sorted(calls, key=file.position):
            if step := self._step(call):
                self.steps.append(step)

    def _find_effects(self, node: cst.CSTNode) -> Effects:
        changed = tuple(self._changed_in_place(node))
        return _effects(node).then(Effects(reads=changed, writes=changed))

    def _is_backward(self, call: cst.Call) -> bool:
        """Return whether the call is a statement `loss.backward()`, perhaps with `retain_graph`."""
        is_plain = all(keyword_of(argument) == "retain_graph" for argument in call.args)
        is_statement = isinstance(self._file.parents[call], cst.Expr)
        return is_plain and is_statement and m.matches(call.func, _BACKWARD)

    def _step(self, call: cst.Call) -> TrainingStep | None:
        """Return the step of a `backward` call. Its forward pass must lie in the call's block, or in one around it."""
        loss: Any = cst.ensure_type(call.func, cst.Attribute).value
        if m.matches(loss, m.Call(m.Attribute(attr=m.Name("scale")), [m.Arg()])):  # A GradScaler's.
            loss = loss.args[0].value
        needed = set(self._effects(loss).reads)
        for level in self._levels(call):
            dependencies = self._dependencies(level.earlier, needed)
            if (forward := self._differentiable(dependencies)) or self._mentions_model(loss):
                return self._arranged(call, loss, level, dependencies, forward)
            if dependencies:
                break
        return None

    def _levels(self, node: cst.CSTNode) -> list[_Level]:
        """Return each statement around `node` in its function, innermost first."""
        levels = []
        for ancestor in [node, *self._file.ancestors(node)]:
            if ancestor is self._file.scope_of[node].node:
                break
            block = self._file.parents[ancestor]
            if isinstance(ancestor, cst.BaseStatement) and isinstance(block, cst.IndentedBlock | cst.Module):
                levels.append(_Level(ancestor, block.body[: block.body.index(ancestor)]))
        return levels

    def _dependencies(self, statements: Sequence[cst.BaseStatement], needed: set[str]) -> list[cst.BaseStatement]:
        """Return the statements that the `needed` names depend on, but for those that build or train."""
        found, needed = [], set(needed)
        for statement in reversed(statements):
            effects = self._effects(statement)
            if needed & set(effects.writes) and not self._builds_or_trains(statement):
                found.append(statement)
                needed = (needed - effects.sets) | set(effects.reads)
        return found[::-1]

    def _builds_or_trains(self, statement: cst.BaseStatement) -> bool:
        """Return whether the statement defines something, makes a model, or holds a training step of its own."""
        if isinstance(statement, cst.FunctionDef | cst.ClassDef) or m.findall(statement, _BACKWARD):
            return True
        assignments = (cst.ensure_type(found, cst.Assign) for found in m.findall(statement, m.Assign()))
        return any(tag.MODULE in self._values.of(assignment.value) for assignment in assignments)

    def _differentiable(self, dependencies: list[cst.BaseStatement]) -> list[cst.BaseStatement]:
        """Return the statements that a gradient flows through: uses of a model, and what follows from them."""
        found, carrying = list[cst.BaseStatement](), set[str]()
        for statement in dependencies:
            effects = self._effects(statement)
            scope = self._file.scope_of[statement]
            computes = not all(self._is_model(scope, name) for name in effects.writes)  # Unlike `model.train()`.
            starts = self._mentions_model(statement) and (bool(found) or computes)
            if not self._is_no_grad(statement) and (starts or carrying & set(effects.reads)):
                found.append(statement)
                carrying.update(effects.writes)
        return found

    def _is_no_grad(self, statement: cst.BaseStatement) -> bool:
        items = statement.items if isinstance(statement, cst.With) else ()
        return any(
            self._project.torch_name(self._file, getattr(item.item, "func", item.item)) in _NO_GRAD for item in items
        )

    def _mentions_model(self, node: cst.CSTNode) -> bool:
        """Return whether the node reads a module or a variable, for more than its device."""
        for mention in m.findall(node, m.Name() | m.Attribute()):
            if mention in self._file.stores or mention not in self._file.parents:
                continue
            tags, parent = self._values.of(mention), self._file.parents[mention]
            if tags & {tag.MODULE, tag.VARIABLE} and not m.matches(parent, m.Attribute(attr=m.Name("device"))):
                return True
            if (
                not tags
                and isinstance(parent, cst.Call)
                and parent.func is mention
                and self._is_called_variable(mention)
            ):
                return True
        return False

    def _is_called_variable(self, callee: cst.CSTNode) -> bool:
        """Return whether an unknown callee is taken for a module, as in `net(x)` and `self.net(x)`."""
        if isinstance(callee, cst.Attribute):
            return m.matches(callee.value, m.Name("self"))
        name = cst.ensure_type(callee, cst.Name).value
        return not hasattr(builtins, name) and self._project.referent(self._file, callee) is None

    def _arranged(
        self,
        call: cst.Call,
        loss: cst.BaseExpression,
        level: _Level,
        dependencies: list[cst.BaseStatement],
        forward: list[cst.BaseStatement],
    ) -> TrainingStep | None:
        """Return the step with this forward pass, or None if those statements cannot move into a function."""
        scope = self._file.scope_of[call]
        repeated = [statement for statement in forward if any(statement in step.forward for step in self.steps)]
        own = [statement for statement in forward if statement not in repeated]
        anchor = level.holder
        postponed: list[cst.BaseStatement] = []
        if own:
            loss_reads = set(self._effects(loss).reads)
            feed_loss = [statement for statement in dependencies if loss_reads & set(self._effects(statement).writes)]
            anchor = max([own[-1], *feed_loss], key=self._file.position)
            stretch = level.earlier[level.earlier.index(own[0]) : level.earlier.index(anchor) + 1]
            others = [statement for statement in stretch if statement not in forward]
            own, postponed = self._keep_in_order(own, others, dependencies)
        forward = sorted([*repeated, *own], key=self._file.position)
        if any(m.findall(statement, _LEAVES_FUNCTION) or self._writes_outside(statement) for statement in forward):
            return None

        written = in_turn(self._effects(statement) for statement in forward if statement not in repeated).writes
        outputs = [
            name for name in written if not self._is_model(scope, name) and self._is_read_after(name, scope, forward)
        ]
        reads = in_turn(map(self._effects, [*forward, loss])).then(Effects(reads=tuple(outputs))).reads
        inputs = [name for name in reads if self._needs_passing(scope, name)]
        start = forward[0] if forward else level.holder
        unsure = [name for name in inputs if not any(self._always_reads(statement, name) for statement in forward)]
        unbound = {name: first for name in unsure if (first := self._where_unbound(name, scope, start))}

        caveats = []
        if repeated:
            caveats.append("part of this forward pass runs a second time, and draws and updates statistics again")
        if self._model_runs_outside(level, inputs):
            caveats.append("no gradient flows into what a model computed outside this block")
        suffix = self._suffix(scope)
        return TrainingStep(call, loss, anchor, forward, postponed, repeated, inputs, outputs, unbound, suffix, caveats)

    def _keep_in_order(
        self, own: list[cst.BaseStatement], others: list[cst.BaseStatement], dependencies: list[cst.BaseStatement]
    ) -> tuple[list[cst.BaseStatement], list[cst.BaseStatement]]:
        """Return the statements that move into the function, and those that are postponed until after its call.

        `others` stand among `own`. One that conflicts with a statement which moves past it must move too: into the
        function if the loss depends on it, and otherwise behind the call.
        """
        moved, postponed = list(own), list[cst.BaseStatement]()
        for statement in others:
            position = self._file.position(statement)
            passing = [earlier for earlier in (*moved, *postponed) if self._file.position(earlier) < position]
            if any(self._conflict(statement, earlier) for earlier in passing):
                (moved if statement in dependencies else postponed).append(statement)
        return moved, postponed

    def _conflict(self, later: cst.BaseStatement, earlier: cst.BaseStatement) -> bool:
        """Return whether one statement writes what the other reads or writes, so that they cannot swap places."""
        first, second = self._effects(earlier), self._effects(later)
        return bool({*second.reads, *second.writes} & set(first.writes) or set(second.writes) & set(first.reads))

    def _model_runs_outside(self, level: _Level, inputs: list[str]) -> bool:
        """Return whether a block further out computes one of the inputs by calling a model."""
        for outer in self._levels(level.holder)[1:]:
            for statement in self._differentiable(self._dependencies(outer.earlier, set(inputs))):
                calls = (cst.ensure_type(found, cst.Call) for found in m.findall(statement, m.Call()))
                if any(tag.MODULE in self._values.of(call.func) for call in calls):
                    return True
        return False

    def _suffix(self, scope: Scope) -> str:
        """Return "" for a scope's first step, and "_2", "_3" and so on where the plain names are taken."""
        taken = sum(self._file.scope_of[step.call] is scope for step in self.steps)
        if scope.find("grads") or scope.find("compute_loss"):
            taken += 1
        return f"_{taken + 1}" if taken else ""

    def _writes_outside(self, statement: cst.BaseStatement) -> bool:
        """Return whether it sets an attribute of a plain object, which under jit would be a copy."""
        targets = m.findall(statement, m.AssignTarget(m.Attribute()) | m.AugAssign(m.Attribute()))
        return any(tag.MODULE not in self._values.of(assignment.target.value) for assignment in targets)  # type: ignore[attr-defined]

    def _needs_passing(self, scope: Scope, name: str) -> bool:
        """Return whether the name must be a parameter. Only built-ins and global definitions and imports need not."""
        home = scope.find(name)
        if home is None:
            return False
        return home.is_function or any(binding.how not in ("definition", "import") for binding in home.bindings[name])

    def _is_model(self, scope: Scope, name: str) -> bool:
        """Return whether the name holds a module, or something else that the function need not return."""
        if not self._needs_passing(scope, name):
            return True
        return any(tag.MODULE in self._values.of(read) for read in scope.reads[name])

    def _is_read_after(self, name: str, scope: Scope, forward: list[cst.BaseStatement]) -> bool:
        """Return whether the name is read outside the forward pass, or by the pass itself on the loop's next turn."""
        for read in scope.reads[name]:
            is_outside = not any(ancestor in forward for ancestor in self._file.ancestors(read))
            if is_outside and self._file.scope_of[read].find(name) is scope.find(name):
                return True
        return name in in_turn(map(self._effects, forward)).reads

    def _always_reads(self, statement: cst.CSTNode, name: str) -> bool:
        """Return whether the statement reads the name on every path through it."""
        if isinstance(statement, cst.With):
            return any(self._always_reads(inner, name) for inner in statement.body.body)
        is_plain = isinstance(statement, cst.SimpleStatementLine) and not m.findall(statement, m.IfExp())
        return is_plain and name in self._effects(statement).reads

    def _where_unbound(self, name: str, scope: Scope, statement: cst.BaseStatement) -> cst.CSTNode | None:
        """If `name` may have no value at `statement`, return the statement before which it can be set to None."""
        bindings, levels = scope.bindings.get(name, []), self._levels(statement)
        if not bindings or any(binding.how not in ("value", "element") for binding in bindings):
            return None
        for holder, earlier in levels:
            if isinstance(holder, cst.For) and holder is not statement and name in self._effects(holder.target).reads:
                return None
            if any(name in self._effects(previous).sets for previous in earlier):
                return None
        if scope.is_function and m.findall(scope.node, m.NameItem(m.Name(name))):  # It is `global`.
            return None
        outermost = levels[-1]
        writers = (previous for previous in outermost.earlier if name in self._effects(previous).writes)
        return next(writers, outermost.holder)
