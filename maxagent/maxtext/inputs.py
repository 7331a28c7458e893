"""Finding the weights, the model's class and MaxText's environment."""

import json
import re
import shutil
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from maxagent.errors import InputError
from maxagent.migration import SUPPORT_MODULE, MigratedModel
from maxagent.migration.emitted.support.weights.stored import WEIGHT_FILE_NAMES, _checkpoint_files, _located

LIBRARY = "transformers_jax"

_WEIGHTS_FIX = "Give a Hugging Face name, or a folder that save_pretrained wrote."
_CLASS = re.compile(r"^class\s+(\w+)\s*\(([^)]*)\)", re.MULTILINE)
_PROBE = (
    "import importlib.util, json, sys; spec = importlib.util.find_spec('maxtext'); "
    "print(json.dumps([spec and spec.origin, sys.prefix, sys.base_prefix, *sys.path]))"
)
_PROBE_SECONDS = 60


@dataclass(frozen=True)
class Pretrained:
    """A local `folder` with a model's configuration and weights. In Hugging Face's cache, its `files` lie elsewhere."""

    folder: Path
    files: list[Path]
    tokenizer: str | None


@dataclass(frozen=True)
class ModelClass:
    module: str
    name: str
    bases: frozenset[str]


@dataclass(frozen=True)
class Environment:
    """An interpreter that has MaxText, and the paths that it reads."""

    python: Path
    readable: tuple[Path, ...]


def read_config(source: str | Path) -> dict[str, Any]:
    """The config.json of a folder or of a Hugging Face name. This downloads no weights yet."""
    file = _folder_of(source) / "config.json"
    try:
        config = dict(json.loads(file.read_text(encoding="utf-8-sig")))
    except (OSError, ValueError, TypeError):
        raise InputError(f"{source} is no folder with a readable config.json. {_WEIGHTS_FIX}") from None
    if config.get("quantization_config"):
        raise InputError(f"{source} is quantised. Give weights in float32, bfloat16 or float16.")
    return config


def find_weights(source: str | Path) -> Pretrained:
    """Open a folder, or download the model of that name, which a confined child could not."""
    folder = _folder_of(source)
    try:
        shards, _ = _checkpoint_files(source, WEIGHT_FILE_NAMES)
    except (OSError, ValueError) as error:
        raise InputError(str(error)) from None
    tokenizer: str | None = str(source)
    if Path(source).exists():
        tokenizer = str(folder) if (folder / "tokenizer_config.json").exists() else None
    return Pretrained(folder, [file.resolve() for file in (*shards, *folder.glob("*.json"))], tokenizer)


def _folder_of(source: str | Path) -> Path:
    try:
        return _located(source, "config.json", "generation_config.json").resolve()
    except OSError as error:
        raise InputError(f"{str(error).partition(' Give ')[0].rstrip('.')}. {_WEIGHTS_FIX}") from None


def find_class(migration: MigratedModel, config: dict[str, Any], name: str | None) -> ModelClass:
    """The migrated class called `name`, or else the one that the weights were saved from."""
    classes = list(_classes_in(migration))
    wanted = name or next(iter(config.get("architectures") or ()), None)
    if wanted:
        found = [cls for cls in classes if wanted in (cls.name, f"{cls.module}.{cls.name}")]
    else:
        package = f"{LIBRARY}.models.{config.get('model_type')}."
        found = [cls for cls in classes if cls.module.startswith(package) and cls.name.endswith("ForCausalLM")]
    if not found:
        lacking = wanted or f"causal language model of the type {config.get('model_type')}"
        raise InputError(
            f"{migration.root} has no {lacking}. "
            "Migrate again with an example that builds one, or name the class to load with --model."
        )
    # The weights of a user's subclass often still name the base class, whose code may compute something else.
    subclasses = [] if name else [cls for cls in classes if found[0].name in cls.bases and cls not in found]
    if len(choices := [*found, *subclasses]) > 1:
        names = " or ".join(f"{cls.module}.{cls.name}" if len(found) > 1 else cls.name for cls in choices)
        raise InputError(f"The weights could be for {names}. Choose with --model.")
    return found[0]


def _classes_in(migration: MigratedModel) -> Iterator[ModelClass]:
    """The top-level classes. They are found in the text, so that a broken file of no concern stops nothing."""
    for file in _python_files(migration.root):
        parts = file.relative_to(migration.root).with_suffix("").parts
        package = [migration.package] if migration.package and parts[0] != LIBRARY else []
        module = ".".join([*package, *parts]).removesuffix(".__init__")
        for name, bases in _CLASS.findall(file.read_text(encoding="utf-8-sig", errors="replace")):
            yield ModelClass(module, name, frozenset(re.findall(r"\w+", bases)))


def _python_files(folder: Path) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if path.suffix == ".py" and path.is_file():
            yield path
        is_code = path.name.isidentifier() and path.name != SUPPORT_MODULE and not path.is_symlink()
        if is_code and path.is_dir() and not (path / "pyvenv.cfg").exists():
            yield from _python_files(path)


def find_environment(python: str | Path) -> Environment:
    """Ask an interpreter, or that of an environment's folder, where its files are. This does not import MaxText."""
    fix = "Give the bin/python of an environment that has MaxText, or leave --python out."
    found = shutil.which(Path(python, "bin/python") if Path(python).is_dir() else python)
    if found is None:
        raise InputError(f"{python} is no program. {fix}")
    interpreter = Path(found).absolute()  # Following the link would leave a virtual environment.
    try:
        answer = subprocess.run([interpreter, "-I", "-c", _PROBE], capture_output=True, timeout=_PROBE_SECONDS)
        origin, prefix, base_prefix, *import_paths = json.loads(answer.stdout.splitlines()[-1])
    except (OSError, subprocess.TimeoutExpired, ValueError, IndexError, TypeError):
        raise InputError(f"{python} is no working Python. {fix}") from None
    if not origin:
        raise InputError(f"{python} has no MaxText. {fix}")
    installation = [Path(root, part) for root in (prefix, base_prefix) for part in ("bin", "lib", "pyvenv.cfg")]
    readable = (interpreter.resolve(), Path(origin).parent, *installation, *map(Path, import_paths))
    return Environment(interpreter, readable)
