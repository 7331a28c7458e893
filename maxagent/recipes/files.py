"""The files that a recipe adds to `OUT`."""

import re
from pathlib import Path

import jinja2

from maxagent.migration import MigratedModel
from maxagent.migration.protocol.import_paths import import_paths
from maxagent.recipes.protocol import CausalModel
from maxagent.tested_versions import requirements_text

PACKAGE = "tunix_recipe"
POLICY_FILE = f"{PACKAGE}/policy.py"
BUILDER_FILE = f"{PACKAGE}/builder.py"
REQUIREMENTS_FILE = "requirements-tunix.txt"

_EMITTED = Path(__file__).with_name("emitted")
# The scripts work around particulars of this release of Tunix.
_REQUIREMENTS = ["flax", "google-tunix==0.1.7", "jax", "jaxlib", "optax", "qwix", "transformers"]
_BUILDER_DOCSTRING = '"""The model of the migration\'s example. Give it the sizes of your checkpoint."""\n\n'
_AS_PACKAGE = """
import importlib.util
import sys
from pathlib import Path

# The migrated folder is itself a package, whatever it is called now.
_spec = importlib.util.spec_from_file_location({name!r}, Path(__file__).parents[1] / "__init__.py")
sys.modules[_spec.name] = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(sys.modules[_spec.name])
"""
_WITH_SRC = """
import sys
from pathlib import Path

sys.path.insert(1, str(Path(__file__).parents[1] / "src"))
"""


def script_of(method: str) -> str:
    return f"tunix_{method}.py"


def recipe_files(method: str, model: CausalModel, builder: str, migrated: MigratedModel) -> dict[str, str]:
    """The source of each file by its path."""
    paths = [_EMITTED / script_of(method), *sorted((_EMITTED / PACKAGE).glob("*.py"))]
    files = {path.relative_to(_EMITTED).as_posix(): path.read_text(encoding="utf-8") for path in paths}
    if migrated.package:
        files[f"{PACKAGE}/__init__.py"] += _AS_PACKAGE.format(name=migrated.package)
    elif len(import_paths(migrated.root)) > 1:
        files[f"{PACKAGE}/__init__.py"] += _WITH_SRC
    if not model.pretrained_module:
        files[BUILDER_FILE] = _BUILDER_DOCSTRING + builder
    return files | {POLICY_FILE: _policy(model), REQUIREMENTS_FILE: requirements_text(_REQUIREMENTS)}


def _policy(model: CausalModel) -> str:
    source = (_EMITTED / PACKAGE / "policy.py.jinja").read_text(encoding="utf-8")
    template = jinja2.Template(source, trim_blocks=True, keep_trailing_newline=True)
    head = re.escape(model.head.replace(".", "/")) if model.head else None
    return template.render(model=model, lora_modules=f"(?!{head}$).*" if head else ".*")
