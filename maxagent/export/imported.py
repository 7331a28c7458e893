"""The user's files that an export's kernels and reference import. They become plain files again, in `imported/`."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from maxagent.kernels.imports.record import IMPORTED_FOLDER, Imports, imported_files, imports_of, with_record

LOADER_FILE = Path(__file__).with_name("emitted") / "private_imports.py"


@dataclass(frozen=True)
class Unpacked:
    """The text of each file by its path, and for each module that imports any, its folder and its package."""

    files: dict[str, str]
    homes: dict[str, tuple[str, str]]
    installed: dict[str, str]  # The version of each distribution that they import.


def unpack(sources: Mapping[str, str]) -> Unpacked:
    """Write out some modules with what they import. They share a folder, unless they have different texts of a file."""
    unpacked = Unpacked({}, {}, {})
    for module, source in sources.items():
        imports, files = imports_of(source), imported_files(source)
        unpacked.installed.update(imports.installed)
        if files:
            agrees = all(unpacked.files.get(f"{IMPORTED_FOLDER}/{path}", text) == text for path, text in files.items())
            folder = IMPORTED_FOLDER if agrees else f"{IMPORTED_FOLDER}_{module}"
            unpacked.files.update({f"{folder}/{path}": text for path, text in files.items()})
            unpacked.files[LOADER_FILE.name] = LOADER_FILE.read_text(encoding="utf-8")
            unpacked.homes[module] = folder, imports.package
            source = with_record(source, Imports(package=imports.package, installed=imports.installed, folder=folder))
        unpacked.files[f"{module}.py"] = source
    return unpacked


def unpacked_earlier(out: Path) -> list[str]:
    """The files that `unpack` gave for an export that is in this folder."""
    if not (out / LOADER_FILE.name).exists():
        return []
    folders = [out / IMPORTED_FOLDER, *(out / f"{IMPORTED_FOLDER}_{module.stem}" for module in out.glob("*.py"))]
    copies = [file.relative_to(out).as_posix() for folder in folders for file in folder.rglob("*.py")]
    return [LOADER_FILE.name, *copies]
