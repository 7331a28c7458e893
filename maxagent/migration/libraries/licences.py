"""The licence and the notice of origin that go with a library's excerpt."""

import importlib.metadata
import importlib.util
import re
from pathlib import Path

from maxagent.migration.protocol.plumbing import migrated_name

_LICENCE_FILE = re.compile(r"(LICEN[CS]E|COPYING|NOTICE)", re.IGNORECASE)
_ORIGIN = """\
The files in this folder are derived from {name} {version}, and remain under its licence{licence}.
maxagent changed them: it kept the parts that one project uses, and rewrote them from PyTorch to JAX.
"""


def origin_file(package: str) -> str:
    """The path in `OUT` of the file that says where an excerpt is from."""
    return f"{migrated_name(package)}/ORIGIN.txt"


def notices_of(package: str) -> dict[str, bytes]:
    """An installed package's licence files and its notice of origin, by their paths in `OUT`."""
    names = importlib.metadata.packages_distributions().get(package)
    distribution = importlib.metadata.distribution(names[0]) if names else None
    licences = _licences_in_metadata(distribution) or _licences_beside_the_code(package)

    folder = migrated_name(package)
    notices = {f"{folder}/{name}": file.read_bytes() for name, file in licences.items() if file.is_file()}
    where = f", in {', '.join(sorted(licences))}" if licences else ". No licence file came with it, so ask its authors"
    version = distribution.version if distribution else "(of no known version)"
    notices[origin_file(package)] = _ORIGIN.format(name=package, version=version, licence=where).encode()
    return notices


def _licences_in_metadata(distribution: importlib.metadata.Distribution | None) -> dict[str, Path]:
    files = distribution.files if distribution else None
    in_metadata = (file for file in files or () if file.parts[0].endswith("-info"))
    return {file.name: Path(file.locate()) for file in in_metadata if _LICENCE_FILE.match(file.name)}


def _licences_beside_the_code(package: str) -> dict[str, Path]:
    """For a package that was installed from a checkout, or not by pip at all."""
    spec = importlib.util.find_spec(package)
    home = Path(spec.origin or "").parent if spec else Path()
    files = list(home.iterdir())
    if home.parent.name != "site-packages":
        files += home.parent.iterdir()
    return {file.name: file for file in files if _LICENCE_FILE.match(file.name) and file.is_file()}
