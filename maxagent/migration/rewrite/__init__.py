"""The rewriter: it turns PyTorch source into Flax NNX source by rules, without running either.

The rest of the migration uses only the names that this module exports. Each layer imports only from those below it:

    rewriter.py   `rewrite_project`, which analyses a project and then rewrites each of its files
    handlers/     the new code for each kind of statement and expression
    engine/       the state of one file's rewrite, and the filling of templates
    tables/       PyTorch's operators and their JAX forms
    aliasing/     which tensors share memory, and so what must follow each in-place write
    analysis/     what each name refers to, and what type each value has

A new PyTorch operator is one row in a table. `tables/__init__.py` shows how to write it.
"""

from maxagent.migration.rewrite.engine.context import Gap
from maxagent.migration.rewrite.rewriter import ModuleClass, Rewritten, rewrite_project

__all__ = ["Gap", "ModuleClass", "Rewritten", "rewrite_project"]
