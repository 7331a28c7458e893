"""Imports of PyTorch under `try`: whether the import or its fallback holds in the migrated code."""

import functools
from collections.abc import Callable, Sequence

import libcst as cst
import libcst.matchers as m

from maxagent.migration.protocol.torch_names import NAMESPACES, short_torch_name
from maxagent.migration.rewrite.analysis.scopes import Binding, SourceFile

# Code that guards an import of these works without them.
_ACCELERATORS = frozenset({"apex", "triton", "xformers", "flash_attn", "fairscale", "deepspeed"})
_CATCHES_IMPORT = m.Name("ImportError") | m.Name("ModuleNotFoundError") | m.Name("Exception")
_GIVES_UP = m.Raise() | m.Call(m.Name("exit") | m.Attribute(attr=m.Name("exit")))


def is_placeholder(binding: Binding) -> bool:
    """Return whether the binding is `name = None`."""
    return binding.how == "value" and isinstance(binding.node, cst.Name) and binding.node.value == "None"


def _guard(file: SourceFile, node: cst.CSTNode) -> cst.Try | None:
    """Return the `try` that has this import directly in its body, if there is one."""
    block = file.parents[node]
    if isinstance(block, cst.SimpleStatementLine):
        block = file.parents[block]
    guard = file.parents.get(block)
    return guard if isinstance(guard, cst.Try) and guard.handlers else None


def _is_fallback(file: SourceFile, binding: Binding, guard: cst.Try) -> bool:
    """Return whether the binding lies in one of the guard's `except` clauses."""
    return any(node in guard.handlers for node in file.ancestors(binding.node))


def _survives_failed_import(guard: cst.Try) -> bool:
    """Return whether a handler catches a failed import, and no handler raises or exits."""
    if any(m.findall(handler.body, _GIVES_UP) for handler in guard.handlers):
        return False
    return any(not handler.type or m.findall(handler.type, _CATCHES_IMPORT) for handler in guard.handlers)


class ImportGuards:
    """Decides which guarded imports fail in the migrated code.

    `is_known` says whether a name of PyTorch's has a translation.
    """

    def __init__(self, is_known: Callable[[str], bool]) -> None:
        self._is_known = is_known
        self.optional_library = functools.cache(self._optional_library)

    def _optional_library(self, file: SourceFile, node: cst.CSTNode) -> str | None:
        """Return what this statement imports, if that has no translation and the code has a way to do without it."""
        guard = _guard(file, node)
        if guard is None or not _survives_failed_import(guard):
            return None
        for bindings in file.scope_of[node].bindings.values():
            for binding in bindings:
                short = short_torch_name(binding.imported) if binding.node is node else None
                if short is None or short in NAMESPACES or self._is_known(short):
                    continue
                fallbacks = (other for other in bindings if _is_fallback(file, other, guard))
                has_substitute = isinstance(node, cst.ImportFrom) and not all(map(is_placeholder, fallbacks))
                if has_substitute or binding.imported.split(".")[0] in _ACCELERATORS:
                    return binding.imported
        return None

    def _fails(self, file: SourceFile, guard: cst.Try) -> bool:
        """Return whether an import in the guard's body will raise in the migrated code."""
        imports = m.findall(guard.body, m.Import() | m.ImportFrom())
        return any(_guard(file, node) is guard and self.optional_library(file, node) for node in imports)

    def live(self, file: SourceFile, bindings: Sequence[Binding], is_tested: bool) -> Sequence[Binding]:
        """Return those of one name's bindings that can hold in the migrated code.

        A failed import still says what its name means, unless the name `is_tested`, as in `if name is None`.
        """
        for binding in bindings if len(bindings) > 1 else ():
            guard = _guard(file, binding.node) if short_torch_name(binding.imported) else None
            if guard is None:
                continue
            others = [other for other in bindings if other is not binding]
            if self.optional_library(file, binding.node):
                if is_tested or not all(map(is_placeholder, others)):
                    return self.live(file, others, is_tested)
            elif _only_imports_torch(file, guard) and not self._fails(file, guard):
                kept = [other for other in bindings if not _is_fallback(file, other, guard)]
                if len(kept) < len(bindings):
                    return self.live(file, kept, is_tested)
        return bindings


def _only_imports_torch(file: SourceFile, guard: cst.Try) -> bool:
    """Return whether nothing else in the `try` can fail and so bring on the fallback."""
    statements = set(m.findall(guard.body, m.Import() | m.ImportFrom()))
    scope = file.scope_of[guard]
    imported = [binding for bindings in scope.bindings.values() for binding in bindings if binding.node in statements]
    can_raise = m.findall(guard.body, m.Call() | m.Raise() | m.Assert())
    return not can_raise and all(short_torch_name(binding.imported) for binding in imported)
