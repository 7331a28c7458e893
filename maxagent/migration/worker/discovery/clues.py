"""All that a repository says about how to build its models, gathered from its files."""

import ast
import contextlib
import time
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field

from maxagent.migration import notebooks
from maxagent.migration.protocol.calls import InferExamplesRequest
from maxagent.migration.protocol.import_paths import module_name
from maxagent.migration.worker.discovery import settings, snippets
from maxagent.migration.worker.discovery.settings import Settings
from maxagent.migration.worker.discovery.snippets import Usage
from maxagent.source_files import parse_source, read_text

_LONGEST_FILE = 2**19  # In characters.
_SECONDS = 60


@dataclass
class Clues:
    """`usages` are listed under the name of their class or factory, those with a call first."""

    usages: defaultdict[str, list[Usage]] = field(default_factory=lambda: defaultdict(list))
    settings: list[Settings] = field(default_factory=list)

    def best_settings(self, names: Collection[str], own_name: str) -> Settings:
        """Those that have the most of `names`. Of equals, those that name the class win."""

        def merit(found: Settings) -> tuple[int, bool]:
            return len(found.keys() & names), own_name in found.values()

        best = max(self.settings, key=merit, default={})
        return best if merit(best)[0] else {}


def gather(request: InferExamplesRequest) -> Clues:
    clues, usages = Clues(), []
    deadline = time.monotonic() + _SECONDS
    for path in request.clue_paths:
        if time.monotonic() > deadline:
            break
        with contextlib.suppress(Exception):  # A file that cannot be read is only one clue less.
            if path.endswith(".md"):
                usages += snippets.in_document(read_text(request.root / path, "document", _LONGEST_FILE))
            elif path.endswith(settings.SUFFIXES):
                clues.settings += settings.in_file(path, read_text(request.root / path, "file", _LONGEST_FILE))
            elif path.endswith((".py", notebooks.SUFFIX)):
                tree: ast.Module = parse_source(notebooks.read_code(request.root / path))
                usages += snippets.in_module(tree, module_name(request.root, path, request.package))
                clues.settings += filter(None, [settings.in_script(tree)])
    for usage in sorted(usages, key=lambda usage: usage.call is None):
        clues.usages[usage.name].append(usage)
    return clues
