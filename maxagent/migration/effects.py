"""Which names a run of statements reads and writes."""

import ast
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_CHANGE_NOTHING = ("zero_grad",)  # That a forward pass could see.


@dataclass(frozen=True)
class Effects:
    """`reads` are of values from before. `writes` may be changed, in part or in place; `sets` are surely replaced."""

    reads: tuple[str, ...] = ()
    writes: tuple[str, ...] = ()
    sets: frozenset[str] = frozenset()

    def then(self, other: "Effects") -> "Effects":
        reads = _distinct([*self.reads, *(name for name in other.reads if name not in self.sets)])
        return Effects(reads, _distinct([*self.writes, *other.writes]), self.sets | other.sets)

    def or_else(self, other: "Effects") -> "Effects":
        return Effects(
            _distinct([*self.reads, *other.reads]), _distinct([*self.writes, *other.writes]), self.sets & other.sets
        )


def _distinct(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(names))


def in_turn(parts: Iterable[Effects]) -> Effects:
    total = Effects()
    for part in parts:
        total = total.then(part)
    return total


def effects_of(*nodes: ast.AST | None) -> Effects:
    return in_turn(map(_effects, filter(None, nodes)))


def _effects(node: ast.AST) -> Effects:
    match node:
        case ast.Name(id=name, ctx=ast.Load()):
            return Effects(reads=(name,))
        case ast.Name(id=name) | ast.FunctionDef(name=name) | ast.ClassDef(name=name):
            own = Effects(writes=(name,), sets=frozenset({name}))
            return own if isinstance(node, ast.Name) else Effects(tuple(_all_reads(node))).then(own)
        case ast.Attribute(ctx=ast.Store()) | ast.Subscript(ctx=ast.Store()):
            return effects_of(*ast.iter_child_nodes(node)).then(_changes(node))
        case ast.Assign(targets=targets, value=value):
            return effects_of(value, *targets)
        case ast.AnnAssign(target=target, value=value) | ast.NamedExpr(target=target, value=value):
            return effects_of(value, target) if value else Effects()
        case ast.AugAssign(target=target, value=value):
            return Effects(_changes(target).writes).then(effects_of(value, target))
        case ast.Expr(value=ast.Call(func=ast.Attribute(value=receiver, attr=method)) as call):
            return effects_of(call).then(Effects() if method in _CHANGE_NOTHING else _changes(receiver))
        case ast.If(test=test, body=body, orelse=other):
            return effects_of(test).then(effects_of(*body).or_else(effects_of(*other)))
        case ast.For(target=target, iter=source, body=body, orelse=other):
            return effects_of(source).then(effects_of(target, *body, *other).or_else(Effects()))
        case ast.While() | ast.Try() | ast.Match():
            return effects_of(*ast.iter_child_nodes(node)).or_else(Effects())
        case ast.Lambda(args=parameters, body=result):
            own_names = {part.arg for part in ast.walk(parameters) if isinstance(part, ast.arg)}
            return Effects(tuple(name for name in effects_of(parameters, result).reads if name not in own_names))
    if isinstance(node, _COMPREHENSIONS):
        loops = [part for loop in node.generators for part in (loop.iter, loop.target, *loop.ifs)]
        return Effects(
            effects_of(*loops, *(child for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr))).reads
        )
    return effects_of(*ast.iter_child_nodes(node))


def _changes(node: ast.expr) -> Effects:
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return Effects(writes=(node.id,)) if isinstance(node, ast.Name) else Effects()


def _all_reads(node: ast.AST) -> Iterator[str]:
    return (part.id for part in ast.walk(node) if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Load))
