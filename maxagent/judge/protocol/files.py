"""The names of the files through which the judge and its children pass what is too large for a request or a reply."""

from pathlib import Path

INPUTS_FOLDER = "given"  # Inside a folder of reference outputs. It is the only part that other children may read.
TIMED_OUTPUTS = "timed"  # The name under which a timed executable's outputs are written.
DUMP_FOLDER = "schedules"  # Where libtpu dumps the kernels that it has compiled, inside a child's scratch folder.


def program_file(folder: Path, number: int = 0) -> Path:
    """The file of a traced program. Number 0 is the full shape's, and those of reduced shapes follow it."""
    return folder / f"{number}.json"


def written_marks(variant: str) -> str:
    """The name of the arrays that say which bytes of a variant's outputs a sample of workgroups has written."""
    return f"written-{variant}"
