"""An excerpt once it is rewritten, and its lines need no longer keep their numbers."""

import re

CUT = "# maxagent: cut"


def without_cuts(source: str) -> str:
    if CUT not in source:
        return source
    # Blank lines on both sides of a cut would add up.
    source = re.sub(rf"\n+(?:[ \t]*{CUT}\n+)+", lambda cut: max(re.findall("\n+", cut[0])[-2:]), f"\n{source}\n")
    return source.strip("\n") + "\n" * bool(source.strip())


def cut_lines(source: str) -> set[int]:
    return {number for number, line in enumerate(source.split("\n"), 1) if line == CUT}
