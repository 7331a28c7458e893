"""Reading code and edits out of a model's reply."""

import re
import textwrap
from collections.abc import Callable

_FENCED = re.compile(r"^[ \t]*(`{3,})[ \t]*(\w*)[^\n`]*\n(.*?)^[ \t]*\1`*[ \t]*$", re.MULTILINE | re.DOTALL)
_EDIT = re.compile(
    r"^[ \t]*<{5,} ?SEARCH[ \t]*\n(.*?)^[ \t]*={5,}[ \t]*\n(.*?)^[ \t]*>{5,} ?REPLACE", re.MULTILINE | re.DOTALL
)
_EDIT_START, _EDIT_END = re.compile(r"<{3,}[ \t]*SEARCH"), re.compile(r">{3,}[ \t]*REPLACE")  # Garbled ones too.
_NOTE_LENGTH = 120


class BadAnswer(Exception):
    """A reply cannot be used. The message is fed back to the model, so it says what to do instead."""


def code_in(reply: str, sign: str) -> str:
    """The last block of Python that the regular expression `sign` is found in.

    Models often quote other code before they answer.
    """
    blocks = [code for _, language, code in _FENCED.findall(reply) if language.lower() in ("", "py", "python")]
    if matching := [code for code in blocks if re.search(sign, code)]:
        return textwrap.dedent(matching[-1])
    raise BadAnswer("it holds no closed ```python block with the code that was asked for")


def summary_of(reply: str) -> str:
    """The first line of a reply's prose, shortened to serve as a candidate's note."""
    prose = _FENCED.sub("", _EDIT.sub("", reply))
    line = next((line for line in prose.splitlines() if line.strip(" #*`")), "no summary")
    return textwrap.shorten(line.strip(" #*`"), _NOTE_LENGTH, placeholder="…")


def source_in(reply: str, parent: str | None = None) -> str:
    """The kernel that a reply gives: a whole file, or `parent` after the reply's edits."""
    if parent is not None and _EDIT_START.search(reply):
        return edited(parent, reply)
    return code_in(reply, r"(?m)^\s*(def workload\(|workload\s*=)")


def edited(source: str, reply: str) -> str:
    """The source after a reply's edits. Raises `BadAnswer` unless each of them applies in exactly one place."""
    edits = _EDIT.findall(reply)
    if any(len(edits) != len(marker.findall(reply)) for marker in (_EDIT_START, _EDIT_END)):
        raise BadAnswer("an edit lacks its <<<<<<< SEARCH, its ======= or its >>>>>>> REPLACE line")
    for number, (old, new) in enumerate(edits, 1):
        try:
            source = _replaced(source, old, new)
        except BadAnswer as error:
            raise BadAnswer(f"edit {number} does not apply: {error}") from None
    return source


def _replaced(source: str, old: str, new: str) -> str:
    """Apply one edit, whose `old` text may be whole lines or a part of one."""
    lines = source.split("\n")
    quoted = [line for line in old.split("\n") if line.strip()]
    if not quoted:
        raise BadAnswer("its SEARCH part is empty")
    # Models often get white space wrong, so it is ignored if nothing matches with it.
    matches = _find_lines(quoted, lines, str.rstrip) or _find_lines(quoted, lines, _without_spaces)
    count = len(matches) or source.count(old.strip())
    if count != 1:
        fix = "add neighbouring lines to it" if count else "copy the lines from the file as it is"
        raise BadAnswer(f"the text that starts {quoted[0].strip()!r} is in the file {count} times; {fix}")
    if not matches:
        return source.replace(old.strip(), new.strip())
    (indices,) = matches
    added = _reindented(new.split("\n")[:-1], quoted, [lines[index] for index in indices])
    return "\n".join([*lines[: indices[0]], *added, *lines[indices[-1] + 1 :]])


def _find_lines(quoted: list[str], lines: list[str], normalise: Callable[[str], str]) -> list[list[int]]:
    """For each place where `quoted` occurs in `lines`, the indices of its lines. Blank lines are passed over."""
    indices = [index for index, line in enumerate(lines) if line.strip()]
    texts = [normalise(lines[index]) for index in indices]
    wanted, length = [normalise(line) for line in quoted], len(quoted)
    return [indices[start : start + length] for start in range(len(texts)) if texts[start : start + length] == wanted]


def _without_spaces(line: str) -> str:
    return "".join(line.split())


def _reindented(new: list[str], quoted: list[str], actual: list[str]) -> list[str]:
    """The `new` lines, each shifted as far as the nearest level of the `quoted` lines is from the `actual` ones."""
    actual_depths: dict[int, int] = {}
    for quoted_line, actual_line in zip(quoted, actual, strict=True):
        actual_depths.setdefault(_depth(quoted_line), _depth(actual_line))
    if all(quoted_depth == actual_depth for quoted_depth, actual_depth in actual_depths.items()):
        return new
    shifted = []
    for line in new:
        level = max((depth for depth in actual_depths if depth <= _depth(line)), default=min(actual_depths))
        indent = " " * (_depth(line) + actual_depths[level] - level)
        shifted.append(indent + line.strip() if line.strip() else "")
    return shifted


def _depth(line: str) -> int:
    """The width of a line's indentation."""
    wide = line.expandtabs(4)
    return len(wide) - len(wide.lstrip())
