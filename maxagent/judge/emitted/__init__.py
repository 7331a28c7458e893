"""The judge's code of which exports hold a copy, so that they time and interpret a kernel just as the judge did.

Each module stands alone: it imports neither maxagent nor its neighbours.
"""

from pathlib import Path

TIMING_FILES = "clocks.py", "paired_timing.py"
GPU_INTERPRETER_FILE = "gpu_interpreter.py"


def emitted_sources(*names: str) -> dict[str, str]:
    """Return the text of each of these modules by its file name, without importing it."""
    return {name: Path(__file__).with_name(name).read_text(encoding="utf-8") for name in names}
