"""`OUT/.maxagent/manifest.json`, which records what a migration wrote and how it was made."""

import hashlib
import json
from pathlib import Path
from typing import Any, NotRequired, TypedDict, cast

from maxagent.atomic_files import STATE_FOLDER
from maxagent.errors import InputError

MANIFEST_FILE = f"{STATE_FOLDER}/manifest.json"
MANIFEST_FORMAT = 1  # Keys have only been added, so every release reads it.


class ManifestExamples(TypedDict):
    """The fields of `Examples`."""

    source: str
    origin: str
    is_users: bool


class ManifestProposal(TypedDict):
    """The fields of `ProposedExamples`."""

    model: str
    examples: list[str]


class ManifestRepair(TypedDict):
    """The fields of `SavedRepair`."""

    file: str
    function: str
    model: str
    code: str
    original: str | None
    set_aside: NotRequired[str | None]


class Recipe(TypedDict, total=False):
    """What `verify` needs in order to check a migration again, and the next migration in order to build on it."""

    examples: ManifestExamples | None
    proposals: list[ManifestProposal]  # Those of the examples that a model wrote.
    command: str | None
    include: list[str]
    repairs: list[ManifestRepair]
    checks: dict[str, Any]  # Those of `verify/earlier_checks.py`.


class Manifest(Recipe, total=False):
    """The whole file. Those of earlier releases lack some keys.

    `files` has the digest of each file as it was written. `left_behind` lists the files that only earlier migrations
    wrote, and that had to stay. `source` is relative to `OUT`, and `source_files` has the digest of each of its files.
    """

    format: int
    source: str
    source_digest: str
    source_files: dict[str, str]
    files: dict[str, str]
    left_behind: list[str]


def read_manifest(out: Path) -> Manifest | None:
    """The manifest in `out`, or None if it has none that can be read."""
    try:
        manifest = json.loads((out / MANIFEST_FILE).read_text(encoding="utf-8"))
        is_newer = manifest["format"] > MANIFEST_FORMAT
    except (OSError, ValueError, KeyError, TypeError):
        return None
    if is_newer:
        raise InputError(f"{out} was written by a newer maxagent. Upgrade, or choose another folder with -o.")
    return cast(Manifest, manifest)


def digest_of(content: bytes) -> str:
    """The digest by which a manifest knows a file."""
    return hashlib.sha256(content).hexdigest()
