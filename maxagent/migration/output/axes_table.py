"""The table of logical axes that goes into `OUT`. It is keyed by class, so that it holds for other configurations."""

import re
from collections import defaultdict
from collections.abc import Sequence

from maxagent.migration.protocol.axes import AxesTable, AxisNames
from maxagent.migration.protocol.cases import Case
from maxagent.migration.verify.verification import CaseResult, outermost

_Key = tuple[str, str]  # A class, and a parameter's path within it.
_INDEX = re.compile(r"\b\d+\b")


def axes_table(case_results: Sequence[CaseResult]) -> AxesTable:
    """List each parameter under the most general key on whose axes all the parameters that it covers agree."""
    # A class that is also tried alone shows less there than it does as a part.
    results = outermost([result for result in case_results if result.axes])
    named = [
        (_keys(result.case, path), names) for result in results for path, names in result.axes.items() if any(names)
    ]
    covered: dict[_Key, list[AxisNames]] = defaultdict(list)
    for keys, names in named:
        for key in keys:
            covered[key].append(names)
    agreed = {key: _agreed(all_names) for key, all_names in covered.items()}

    table: AxesTable = {}
    for keys, names in named:
        if keys:  # Where two examples use one class differently, the first decides.
            cls, path = next((key for key in keys if agreed[key]), keys[-1])
            table.setdefault(cls, {}).setdefault(path, agreed[cls, path] or names)
    return table


def _keys(case: Case, path: str) -> list[_Key]:
    """The keys that would cover a parameter, from the innermost class outwards and from the most wildcards down.

    The support library's layers serve in every role, so they are no keys, unless one is a whole model with parts.
    """
    parts, keys = path.split("."), []
    for depth in reversed(range(len(parts))):
        lineage, inner = case.classes.get(".".join(parts[:depth])), ".".join(parts[depth:])
        if lineage or (depth == 0 and len(parts) > 1):
            cls = lineage[0][1] if lineage else case.name
            keys += [(cls, _INDEX.sub("*", inner, count)) for count in range(len(_INDEX.findall(inner)), 0, -1)]
            keys.append((cls, inner))
    return keys


def _agreed(all_names: Sequence[AxisNames]) -> AxisNames | None:
    """The names that none of these contradicts, if there are such."""
    if len(set(map(len, all_names))) > 1:
        return None
    choices = [set(filter(None, names)) for names in zip(*all_names, strict=True)]
    return None if any(len(names) > 1 for names in choices) else tuple(min(names, default=None) for names in choices)
