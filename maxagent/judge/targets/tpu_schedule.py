"""Reading the VLIW schedule that libtpu dumps for a kernel."""

import re
from dataclasses import dataclass
from pathlib import Path

from maxagent.judge.result import Rejected

_DUMP_FOLDER = "schedules"
# `0x11 LB: > { op ;; op }`: an address, perhaps a label, and one `>` per enclosing loop.
_BUNDLE = re.compile(r"^ *(?:0x[0-9a-f]+|\d+) +(?:[A-Z]{2})?: *(>*) *\{", re.MULTILINE)


@dataclass(frozen=True)
class Schedule:
    """A core issues one bundle per cycle."""

    straight_bundles: int
    looped_bundles: int


def dump_flags() -> str:
    """The folder is relative, since libtpu splits its flags at spaces. Unfiltered, one kernel dumps 50 MB."""
    return (
        f"--xla_jf_dump_to={_DUMP_FOLDER} --xla_jf_dump_llo_text=true --xla_jf_dump_llo_pass_label_regex=final_bundles"
    )


def kernel_name(index: int) -> str:
    return f"judged_kernel_{index}_"


def parse_schedule(text: str) -> Schedule:
    depths = _BUNDLE.findall(text)
    looped = sum(map(bool, depths))
    return Schedule(len(depths) - looped, looped)


def read_schedule(scratch: Path, index: int) -> Schedule:
    dumps = (scratch / _DUMP_FOLDER).glob(f"*-{kernel_name(index)}*[0-9]-final_bundles.txt")
    schedules = [parse_schedule(dump.read_text(errors="replace")) for dump in dumps]
    longest = max(schedules, key=lambda found: found.straight_bundles + found.looped_bundles, default=Schedule(0, 0))
    if longest == Schedule(0, 0):
        raise Rejected("unverified", "libtpu left no schedule that we can read, so the kernel's time is unknown")
    return longest
