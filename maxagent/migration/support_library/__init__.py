"""The support library as source: what it offers to the rules, and the part of it that a project gets.

The library itself is in `maxagent.migration.emitted.support`. It imports JAX, so it is read here and never imported.
"""

from maxagent.migration.support_library.emission import support_files, support_source
from maxagent.migration.support_library.layout import (
    SINGLE_FILE,
    SUPPORT_MODULE,
    can_shard,
    imported_support_modules,
    is_support_file,
    is_support_module,
)
from maxagent.migration.support_library.signatures import (
    accepts,
    attribute_names,
    draws_random_numbers,
    layer_names,
    public_signatures,
)

__all__ = [
    "SINGLE_FILE",
    "SUPPORT_MODULE",
    "accepts",
    "attribute_names",
    "can_shard",
    "draws_random_numbers",
    "imported_support_modules",
    "is_support_file",
    "is_support_module",
    "layer_names",
    "public_signatures",
    "support_files",
    "support_source",
]
