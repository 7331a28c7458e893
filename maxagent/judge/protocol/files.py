"""The names of the files through which the judge and its children pass what is too large for a request or a reply."""

import re
from pathlib import Path

from maxagent.kernels.imports.record import IMPORTED_FOLDER

INPUTS_FOLDER = "given"  # Inside a folder of reference outputs. It is the only part that other children may read.
TIMED_OUTPUTS = "timed"  # The name under which a timed executable's outputs are written.
DUMP_FOLDER = "schedules"  # Where libtpu dumps the kernels that it has compiled, inside a child's scratch folder.

# A child's scratch folder is named by a number. Any other folder is a library's, or one of the kernel's neighbours.
_KERNEL_FILE = re.compile(rf"(?!.*/{IMPORTED_FOLDER}/)(.*@|(.*/)?\d+/)?kernel\.py")


def is_kernel_file(path: str) -> bool:
    """Whether a path in a traceback or a message is the candidate's own file, and not one that it imports."""
    return _KERNEL_FILE.fullmatch(path) is not None


def program_file(folder: Path, number: int = 0) -> Path:
    """The file of a traced program. Number 0 is the full shape's, and those of reduced shapes follow it."""
    return folder / f"{number}.json"


def written_marks(variant: str) -> str:
    """The name of the arrays that say which bytes of a variant's outputs a sample of workgroups has written."""
    return f"written-{variant}"
