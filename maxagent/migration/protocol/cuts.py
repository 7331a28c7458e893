"""The mark on a line that was cut from a library's excerpt.

A cut line is marked, not removed, so that every line keeps the number under which it was observed. Once the excerpt
has been rewritten, the marks go.
"""

import re

CUT = "# maxagent: cut"

_CUTS_WITH_THEIR_BLANK_LINES = re.compile(rf"\n+(?:[ \t]*{CUT}\n+)+")


def without_cuts(source: str) -> str:
    """Remove the marked lines."""
    if CUT not in source:
        return source
    tidied = _CUTS_WITH_THEIR_BLANK_LINES.sub(_longer_of_the_last_two_gaps, f"\n{source}\n")
    ending = "\n" if tidied.strip() else ""
    return tidied.strip("\n") + ending


def _longer_of_the_last_two_gaps(cuts: re.Match[str]) -> str:
    """Blank lines on both sides of a cut would otherwise add up."""
    return max(re.findall("\n+", cuts[0])[-2:])


def cut_lines(source: str) -> set[int]:
    """The numbers of the marked lines, counted from 1."""
    return {number for number, line in enumerate(source.split("\n"), 1) if line == CUT}
