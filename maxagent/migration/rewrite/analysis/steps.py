"""For each `loss.backward()`, the statements before it that compute the loss from a model."""

import ast
import builtins
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import libcst as cst
import libcst.matchers as m

from maxagent.migration.effects import Effects, effects_of, in_turn
from maxagent.migration.protocol import observation as tag
from maxagent.migration.rewrite.analysis.project import Project
from maxagent.migration.rewrite.analysis.scopes import Scope, SourceFile
from maxagent.migration.rewrite.analysis.values import Values

_PRINTER = cst.Module([])
_LEAVES = m.Return() | m.Yield() | m.Await()
_NO_GRAD = ("torch.no_grad", "torch.inference_mode")


@dataclass
class Step:
    """`forward` moves into a function, which is called in the place of `anchor`; `postponed` then follow it.

    `repeated` is the part of `forward` that an earlier step has run too. `unbound` are inputs that may not exist, each
    with the statement before which it can be given a value.
    """

    call: cst.Call
    loss: cst.BaseExpression
    anchor: cst.BaseStatement
    forward: list[cst.BaseStatement]
    postponed: list[cst.BaseStatement]
    repeated: list[cst.BaseStatement]
    inputs: list[str]
    outputs: list[str]
    unbound: dict[str, cst.CSTNode]
    suffix: str
    caveats: list[str] = field(default_factory=list)


def _effects(node: cst.CSTNode) -> Effects:
    code = _PRINTER.code_for_node(node)
    return effects_of(*ast.parse(code if isinstance(node, cst.BaseStatement) else f"({code})").body)


class StepFinder:
    """`changed_in_place` gives the names that a statement changes through aliases or by the functions that it calls."""

    def __init__(
        self, project: Project, file: SourceFile, values: Values, changed_in_place: Callable[[cst.CSTNode], list[str]]
    ) -> None:
        self._project, self._file, self._values = project, file, values
        self._changed_in_place, self._effects = changed_in_place, functools.cache(self._find_effects)
        self.steps: list[Step] = []
        calls = [call for scope in file.scopes.values() for call in scope.calls if self._is_backward(call)]
        for call in sorted(calls, key=file.position):
            self.steps += filter(None, [self._step(call)])

    def _find_effects(self, node: cst.CSTNode) -> Effects:
        changed = tuple(self._changed_in_place(node))
        return _effects(node).then(Effects(reads=changed, writes=changed))

    def _is_backward(self, call: cst.Call) -> bool:
        is_plain = all(one.keyword and one.keyword.value == "retain_graph" for one in call.args)
        is_statement = isinstance(self._file.parents[call], cst.Expr)
        return is_plain and is_statement and m.matches(call.func, m.Attribute(attr=m.Name("backward")))

    def _step(self, call: cst.Call) -> Step | None:
        """The forward pass lies in one block: that of the call, or one around it."""
        loss: Any = cst.ensure_type(call.func, cst.Attribute).value
        if m.matches(loss, m.Call(m.Attribute(attr=m.Name("scale")), [m.Arg()])):  # A GradScaler's.
            loss = loss.args[0].value
        needed = set(self._effects(loss).reads)
        for holder, earlier in self._levels(call):
            relevant = self._relevant(earlier, needed)
            if (forward := self._differentiable(relevant)) or self._mentions_model(loss):
                return self._arranged(call, loss, holder, earlier, relevant, forward)
            if relevant:
                break
        return None

    def _levels(self, node: cst.CSTNode) -> list[tuple[cst.BaseStatement, Sequence[cst.BaseStatement]]]:
        """Each statement around `node` in its function, innermost first, with those before it in its block."""
        levels = []
        for one in [node, *self._file.ancestors(node)]:
            if one is self._file.scope_of[node].node:
                break
            if isinstance(one, cst.BaseStatement) and isinstance(
                block := self._file.parents[one], cst.IndentedBlock | cst.Module
            ):
                levels.append((one, block.body[: block.body.index(one)]))
        return levels

    def _relevant(self, statements: Sequence[cst.BaseStatement], needed: set[str]) -> list[cst.BaseStatement]:
        """Those that `needed` depend on, but for what made the models and what ran without gradients."""
        found, needed = [], set(needed)
        for statement in reversed(statements):
            effects = self._effects(statement)
            if needed & set(effects.writes) and not self._builds_or_trains(statement):
                found.append(statement)
                needed = needed - effects.sets | set(effects.reads)
        return found[::-1]

    def _builds_or_trains(self, statement: cst.BaseStatement) -> bool:
        if isinstance(statement, cst.FunctionDef | cst.ClassDef) or m.findall(
            statement, m.Attribute(attr=m.Name("backward"))
        ):
            return True
        values = (cst.ensure_type(one, cst.Assign).value for one in m.findall(statement, m.Assign()))
        return any(tag.MODULE in self._values.of(value) for value in values)

    def _differentiable(self, relevant: list[cst.BaseStatement]) -> list[cst.BaseStatement]:
        found, carrying = list[cst.BaseStatement](), set[str]()
        for statement in relevant:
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
            self._project.torch_name(self._file, getattr(one.item, "func", one.item)) in _NO_GRAD for one in items
        )

    def _mentions_model(self, node: cst.CSTNode) -> bool:
        for one in m.findall(node, m.Name() | m.Attribute()):
            if one in self._file.stores or one not in self._file.parents:
                continue
            tags, parent = self._values.of(one), self._file.parents[one]
            if tags & {tag.MODULE, tag.VARIABLE} and not m.matches(parent, m.Attribute(attr=m.Name("device"))):
                return True
            if not tags and isinstance(parent, cst.Call) and parent.func is one and self._is_called_variable(one):
                return True
        return False

    def _is_called_variable(self, callee: cst.CSTNode) -> bool:
        """Where nothing was observed, `net(x)` and `self.net(x)` are taken for modules."""
        if isinstance(callee, cst.Attribute):
            return m.matches(callee.value, m.Name("self"))
        name = cst.ensure_type(callee, cst.Name).value
        return not hasattr(builtins, name) and self._project.referent(self._file, callee) is None

    def _arranged(
        self,
        call: cst.Call,
        loss: cst.BaseExpression,
        holder: cst.BaseStatement,
        earlier: Sequence[cst.BaseStatement],
        relevant: list[cst.BaseStatement],
        forward: list[cst.BaseStatement],
    ) -> Step | None:
        repeated = [one for one in forward if any(one in step.forward for step in self.steps)]
        own = [one for one in forward if one not in repeated]
        ends = [
            *own[-1:],
            *(one for one in relevant if set(self._effects(one).writes) & set(self._effects(loss).reads)),
        ]
        anchor = max(ends, key=self._file.position) if own else holder
        postponed: list[cst.BaseStatement] = []
        for statement in earlier[earlier.index(own[0]) : earlier.index(anchor) + 1] if own else ():
            moved = [one for one in (*own, *postponed) if self._file.position(one) < self._file.position(statement)]
            if statement not in forward and any(self._clash(statement, one) for one in moved):
                (own if statement in relevant else postponed).append(statement)
        forward = sorted([*repeated, *own], key=self._file.position)
        if any(m.findall(one, _LEAVES) or self._writes_outside(one) for one in forward):
            return None
        effects, scope = in_turn(map(self._effects, forward)), self._file.scope_of[call]
        written = in_turn(self._effects(one) for one in forward if one not in repeated).writes
        outputs = [
            name for name in written if not self._is_model(scope, name) and self._is_read_after(name, scope, forward)
        ]
        reads = effects.then(self._effects(loss)).then(Effects(tuple(outputs))).reads
        inputs = [name for name in reads if self._is_variable(scope, name)]
        place = forward[0] if forward else holder
        unsure = [name for name in inputs if not any(self._always_reads(one, name) for one in forward)]
        unbound = {name: first for name in unsure if (first := self._where_unbound(name, scope, place))}
        count = sum(self._file.scope_of[step.call] is scope for step in self.steps) + bool(
            scope.find("grads") or scope.find("compute_loss")
        )
        step = Step(
            call, loss, anchor, forward, postponed, repeated, inputs, outputs, unbound, f"_{count + 1}" * bool(count)
        )
        step.caveats += ["part of this forward pass runs a second time, and draws and updates statistics again"] * bool(
            repeated
        )
        outer = (
            one
            for _, before in self._levels(holder)[1:]
            for one in self._differentiable(self._relevant(before, set(inputs)))
        )
        if any(
            tag.MODULE in self._values.of(one.func)
            for statement in outer
            for one in m.findall(statement, m.Call())
            if isinstance(one, cst.Call)
        ):
            step.caveats.append("no gradient flows into what a model computed outside this block")
        return step

    def _clash(self, later: cst.BaseStatement, earlier: cst.BaseStatement) -> bool:
        one, other = self._effects(later), self._effects(earlier)
        return bool({*one.reads, *one.writes} & set(other.writes) or set(one.writes) & set(other.reads))

    def _writes_outside(self, statement: cst.BaseStatement) -> bool:
        """An attribute that is set under jit would be set on a copy."""
        targets = m.findall(statement, m.AssignTarget(m.Attribute()) | m.AugAssign(m.Attribute()))
        return any(tag.MODULE not in self._values.of(one.target.value) for one in targets)  # type: ignore[attr-defined]

    def _is_variable(self, scope: Scope, name: str) -> bool:
        """A global function or import needs no passing. A local one does, or it would be a closure."""
        home = scope.find(name)
        return home is not None and (
            home.is_function or any(one.how not in ("definition", "import") for one in home.bindings[name])
        )

    def _is_model(self, scope: Scope, name: str) -> bool:
        return not self._is_variable(scope, name) or any(
            tag.MODULE in self._values.of(one) for one in scope.reads[name]
        )

    def _is_read_after(self, name: str, scope: Scope, forward: list[cst.BaseStatement]) -> bool:
        """Anywhere else in its scope, or by the next turn of the loop."""
        elsewhere = (
            read for read in scope.reads[name] if not any(one in forward for one in self._file.ancestors(read))
        )
        return (
            any(self._file.scope_of[read].find(name) is scope.find(name) for read in elsewhere)
            or name in in_turn(map(self._effects, forward)).reads
        )

    def _always_reads(self, statement: cst.CSTNode, name: str) -> bool:
        if isinstance(statement, cst.With):
            return any(self._always_reads(one, name) for one in statement.body.body)
        is_plain = isinstance(statement, cst.SimpleStatementLine) and not m.findall(statement, m.IfExp())
        return is_plain and name in self._effects(statement).reads

    def _where_unbound(self, name: str, scope: Scope, statement: cst.BaseStatement) -> cst.CSTNode | None:
        bindings, levels = scope.bindings.get(name, []), self._levels(statement)
        if not bindings or any(one.how not in ("value", "element") for one in bindings):
            return None
        for holder, earlier in levels:
            is_target = (
                isinstance(holder, cst.For) and holder is not statement and name in self._effects(holder.target).reads
            )
            if is_target or any(name in self._effects(one).sets for one in earlier):
                return None
        outermost, before = levels[-1]
        if scope.is_function and m.findall(scope.node, m.NameItem(m.Name(name))):  # It is `global`.
            return None
        return next((one for one in before if name in self._effects(one).writes), outermost)
