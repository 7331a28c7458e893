"""Reading code and edits out of a model's reply."""

import re
import textwrap

_FENCED = re.compile(r"^[ \t]*(`{3,})[ \t]*(\w*)[^\n`]*\n(.*?)^[ \t]*\1`*[ \t]*$", re.MULTILINE | re.DOTALL)
_EDIT = re.compile(
    r"^[ \t]*<{5,} ?SEARCH[ \t]*\n(.*?)^[ \t]*={5,}[ \t]*\n(.*?)^[ \t]*>{5,} ?REPLACE", re.MULTILINE | re.DOTALL
)
_EDIT_START, _EDIT_END = re.compile(r"<{3,}[ \t]*SEARCH"), re.compile(r">{3,}[ \t]*REPLACE")  # Garbled ones too.
_NOTE_LENGTH = 120


class BadAnswer(Exception):
    """The message is fed back to the model, so it says what to do instead."""


def code_in(reply: str, sign: str) -> str:
    """The last block of Python that matches `sign`. Models often quote other code before they answer."""
    blocks = [code for _, language, code in _FENCED.findall(reply) if language.lower() in ("", "py", "python")]
    if matching := [code for code in blocks if re.search(sign, code)]:
        return textwrap.dedent(matching[-1])
    raise BadAnswer("it holds no closed ```python block with the code that was asked for")


def summary_of(reply: str) -> str:
    prose = _FENCED.sub("", _EDIT.sub("", reply))
    line = next((line for line in prose.splitlines() if line.strip(" #*`")), "no summary")
    return textwrap.shorten(line.strip(" #*`"), _NOTE_LENGTH, placeholder="…")


def source_in(reply: str, parent: str | None = None) -> str:
    """A whole kernel file, or `parent` after the reply's edits."""
    if parent is not None and _EDIT_START.search(reply):
        return edited(parent, reply)
    return code_in(reply, r"(?m)^\s*(def workload\(|workload\s*=)")


def edited(source: str, reply: str) -> str:
    """Either every edit applies, in exactly one place, or none does."""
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
    lines, wanted = source.split("\n"), [line for line in old.split("\n") if line.strip()]
    if not wanted:
        raise BadAnswer("its SEARCH part is empty")
    filled = [number for number, line in enumerate(lines) if line.strip()]
    spans = [filled[start : start + len(wanted)] for start in range(len(filled) - len(wanted) + 1)]
    for form in (str.rstrip, lambda line: "".join(line.split())):
        pattern = list(map(form, wanted))
        if found := [
            span for span in spans if all(form(lines[n]) == one for n, one in zip(span, pattern, strict=True))
        ]:
            break
    count = len(found) or source.count(old.strip())
    if count != 1:
        fix = "add neighbouring lines to it" if count else "copy the lines from the file as it is"
        raise BadAnswer(f"the text that starts {wanted[0].strip()!r} is in the file {count} times; {fix}")
    if not found:  # Part of a line.
        return source.replace(old.strip(), new.strip())
    first, last = found[0][0], found[0][-1]
    added = _indented(new.split("\n")[:-1], wanted, [lines[number] for number in found[0]])
    return "\n".join([*lines[:first], *added, *lines[last + 1 :]])


def _indented(new: list[str], quoted: list[str], actual: list[str]) -> list[str]:
    """Each new line is shifted as the nearest level of the quoted lines had to be."""
    levels = {_depth(said): _depth(real) for said, real in reversed(list(zip(quoted, actual, strict=True)))}
    if all(said == real for said, real in levels.items()):
        return new
    shifted = []
    for line in new:
        level = max((said for said in levels if said <= _depth(line)), default=min(levels))
        shifted.append(" " * (levels[level] + _depth(line) - level) + line.strip() if line.strip() else "")
    return shifted


def _depth(line: str) -> int:
    wide = line.expandtabs(4)
    return len(wide) - len(wide.lstrip())
