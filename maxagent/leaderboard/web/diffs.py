"""Two sources side by side, with their syntax and their differences marked."""

import difflib
import functools
import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from pygments.lexers.python import PythonLexer
from pygments.token import Token

_CONTEXT_LINES = 3
# Beyond these sizes, highlighting and aligning would each take seconds.
_MOST_HIGHLIGHTED_CHARACTERS = 200_000
_MOST_ALIGNED_LINES = 5000
_MOST_EXACTLY_ALIGNED_LINES = 1000
_STYLES = {
    Token.Keyword: "keyword",
    Token.Operator.Word: "keyword",
    Token.String: "string",
    Token.Comment: "comment",
    Token.Number: "number",
    Token.Name.Function: "name",
    Token.Name.Class: "name",
    Token.Name.Decorator: "name",
}


class Piece(NamedTuple):
    """A part of a line, with its CSS classes."""

    style: str
    text: str


@dataclass(frozen=True)
class Line:
    """A line of one of the two sources. `marks` are the CSS classes of the whole line."""

    number: int
    pieces: list[Piece]
    marks: str


Row = tuple[Line | None, Line | None]  # An old line beside a new one. Either may have no counterpart.


@dataclass(frozen=True)
class Hunk:
    """Consecutive rows. A folded hunk holds unchanged ones, and is shown only when it is asked for."""

    rows: list[Row]
    is_folded: bool = False


class _Stretch(NamedTuple):
    """The indices of some old lines, and of the new lines that take their place."""

    old: range
    new: range
    differs: bool


@dataclass(frozen=True)
class _Side:
    """One of the two sources, with the CSS classes for its changed lines and for the lines that are `flagged`."""

    lines: list[list[Piece]]
    change_mark: str
    flag_mark: str
    flagged: Collection[int]

    def line(self, index: int | None, counterpart: list[Piece] | None, differs: bool) -> Line | None:
        if index is None:
            return None
        number, pieces = index + 1, self.lines[index]
        if differs and counterpart:
            pieces = _with_change_marked(pieces, _text(counterpart))
        marks = self.change_mark if differs else ""
        if number in self.flagged:
            marks += f" {self.flag_mark}"
        return Line(number, pieces, marks)

    def pieces(self, index: int | None) -> list[Piece] | None:
        return None if index is None else self.lines[index]


def side_by_side(
    old: str, new: str, *, folds: bool = True, unrun: Collection[int] = (), by_model: Collection[int] = ()
) -> list[Hunk]:
    """Align two sources. `unrun` are the numbers of lines to flag in `old`, and `by_model` of those in `new`."""
    left = _Side(_highlighted_lines(old), "removed", "unrun", unrun)
    right = _Side(_highlighted_lines(new), "added", "by-model", by_model)
    stretches = _align(left.lines, right.lines)
    hunks: list[Hunk] = []
    for position, stretch in enumerate(stretches):
        rows = list(_rows(stretch, left, right))
        if folds and not stretch.differs:
            hunks += _folded(rows, is_first=position == 0, is_last=position == len(stretches) - 1)
        else:
            hunks.append(Hunk(rows))
    return [hunk for hunk in hunks if hunk.rows]


def _align(old: Sequence[list[Piece]], new: Sequence[list[Piece]]) -> list[_Stretch]:
    length = max(len(old), len(new))
    if length > _MOST_ALIGNED_LINES:
        return [_Stretch(range(len(old)), range(len(new)), differs=True)]
    is_long = length >= _MOST_EXACTLY_ALIGNED_LINES
    matcher = difflib.SequenceMatcher(None, list(map(_text, old)), list(map(_text, new)), autojunk=is_long)
    return [
        _Stretch(range(old_start, old_stop), range(new_start, new_stop), differs=tag != "equal")
        for tag, old_start, old_stop, new_start, new_stop in matcher.get_opcodes()
    ]


def _rows(stretch: _Stretch, left: _Side, right: _Side) -> Iterator[Row]:
    for old, new in itertools.zip_longest(stretch.old, stretch.new):
        yield left.line(old, right.pieces(new), stretch.differs), right.line(new, left.pieces(old), stretch.differs)


def _folded(rows: list[Row], *, is_first: bool, is_last: bool) -> list[Hunk]:
    """Unchanged rows, with all folded away but those next to a change, if that hides enough of them."""
    start = 0 if is_first else _CONTEXT_LINES
    stop = len(rows) if is_last else len(rows) - _CONTEXT_LINES
    if stop - start <= _CONTEXT_LINES:
        return [Hunk(rows)]
    return [Hunk(rows[:start]), Hunk(rows[start:stop], is_folded=True), Hunk(rows[stop:])]


def _highlighted_lines(source: str) -> list[list[Piece]]:
    if not source:
        return []
    source = source.replace("\r\n", "\n").removesuffix("\n") + "\n"
    lines: list[list[Piece]] = [[]]
    for style, text in _tokens(source):
        first, *later = text.split("\n")
        _append(lines[-1], style, first)
        for part in later:
            lines.append([])
            _append(lines[-1], style, part)
    return lines[:-1]


def _tokens(source: str) -> list[Piece]:
    if len(source) > _MOST_HIGHLIGHTED_CHARACTERS:
        return [Piece("", source)]
    return [Piece(_style(token), text) for _, token, text in PythonLexer().get_tokens_unprocessed(source)]


@functools.cache
def _style(token: Any) -> str:
    """The CSS class for a Pygments token, or for the nearest more general one that has a class."""
    return next((_STYLES[kind] for kind in reversed(token.split()) if kind in _STYLES), "")


def _append(line: list[Piece], style: str, text: str) -> None:
    """Add text to a line, as part of its last piece if that has the same style."""
    if line and line[-1].style == style:
        line[-1] = Piece(style, line[-1].text + text)
    elif text:
        line.append(Piece(style, text))


def _text(pieces: list[Piece]) -> str:
    return "".join(piece.text for piece in pieces)


def _with_change_marked(pieces: list[Piece], counterpart: str) -> list[Piece]:
    """Mark the part of a line that differs from its counterpart, unless that is all of it."""
    text = _text(pieces)
    start, stop = _changed_span(text, counterpart)
    if not text[:start].strip() and stop == len(text):
        return pieces
    marked, offset = [], 0
    for style, part in pieces:
        first, last = max(start - offset, 0), max(stop - offset, 0)
        marked += [Piece(style, part[:first]), Piece(f"{style} change", part[first:last]), Piece(style, part[last:])]
        offset += len(part)
    return [piece for piece in marked if piece.text]


def _changed_span(text: str, other: str) -> tuple[int, int]:
    """What lies between the start and the end that `text` shares with `other`, widened to whole words."""
    start = _shared_start(text, other)
    stop = len(text) - _shared_start(text[start:][::-1], other[start:][::-1])
    while start and text[start - 1].isalnum():
        start -= 1
    while stop < len(text) and text[stop].isalnum():
        stop += 1
    return start, stop


def _shared_start(text: str, other: str) -> int:
    """How many characters two texts have in common at their start."""
    differences = (index for index, (ours, theirs) in enumerate(zip(text, other, strict=False)) if ours != theirs)
    return next(differences, min(len(text), len(other)))
