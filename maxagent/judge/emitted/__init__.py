"""The judge's timing code. Exports hold a copy of it, so that they time a kernel just as the judge did.

Each module stands alone: it imports neither maxagent nor its neighbour.
"""

from pathlib import Path

TIMING_FILES = "clocks.py", "paired_timing.py"


def timing_sources() -> dict[str, str]:
    """Return the text of each timing module by its file name, without importing it."""
    return {name: Path(__file__).with_name(name).read_text(encoding="utf-8") for name in TIMING_FILES}
