"""Two sources side by side, with their syntax and their differences marked."""

import difflib
import functools
import itertools
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from pygments.lexers.python import PythonLexer
from pygments.token import Token

_CONTEXT = 3
_MOST_HIGHLIGHTED, _MOST_ALIGNED = 200_000, 5000  # Characters, and lines. Beyond them, both would take seconds.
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

Piece = tuple[str, str]  # CSS classes, and text.


@dataclass(frozen=True)
class Line:
    """`marks` are CSS classes."""

    number: int
    pieces: list[Piece]
    marks: str


@dataclass(frozen=True)
class Hunk:
    """A folded one holds unchanged lines."""

    rows: list[tuple[Line | None, Line | None]]
    is_folded: bool = False


@functools.cache
def _style(token: Any) -> str:
    return next((_STYLES[kind] for kind in reversed(token.split()) if kind in _STYLES), "")


def _lines(source: str) -> list[list[Piece]]:
    if not source:
        return []
    source = source.replace("\r\n", "\n").removesuffix("\n")
    tokens = PythonLexer().get_tokens_unprocessed(source + "\n") if len(source) < _MOST_HIGHLIGHTED else None
    lines: list[list[Piece]] = [[]]
    for _, token, text in tokens or [(0, Token.Text, source + "\n")]:
        style = _style(token)
        for place, part in enumerate(text.split("\n")):
            lines += [[]] * bool(place)
            if lines[-1] and lines[-1][-1][0] == style:
                lines[-1][-1] = style, lines[-1][-1][1] + part
            elif part:
                lines[-1].append((style, part))
    return lines[:-1]


def _text(pieces: list[Piece]) -> str:
    return "".join(text for _, text in pieces)


def _shared_start(one: str, other: str) -> int:
    return sum(1 for _ in itertools.takewhile(bool, map(str.__eq__, one, other)))


def _with_change_marked(pieces: list[Piece], other: str) -> list[Piece]:
    """What lies between the start and the end that it shares with `other`, out to whole words."""
    own = _text(pieces)
    start = _shared_start(own, other)
    stop = len(own) - _shared_start(own[start:][::-1], other[start:][::-1])
    while start and own[start - 1].isalnum():
        start -= 1
    while stop < len(own) and own[stop].isalnum():
        stop += 1
    if not own[:start].strip() and stop == len(own):
        return pieces
    marked, offset = [], 0
    for style, text in pieces:
        first, last = max(start - offset, 0), max(stop - offset, 0)
        marked += [(style, text[:first]), (f"{style} change", text[first:last]), (style, text[last:])]
        offset += len(text)
    return [piece for piece in marked if piece[1]]


def side_by_side(
    old: str, new: str, *, folds: bool = True, unrun: Collection[int] = (), by_model: Collection[int] = ()
) -> list[Hunk]:
    """`unrun` are lines of `old` to mark, and `by_model` lines of `new`."""
    left, right = _lines(old), _lines(new)
    is_short = max(len(left), len(right)) < _MOST_ALIGNED // 5
    matcher = difflib.SequenceMatcher(None, list(map(_text, left)), list(map(_text, right)), autojunk=not is_short)

    def row(one: int | None, other: int | None, differs: bool) -> tuple[Line | None, Line | None]:
        def line(lines: list[list[Piece]], at: int, rival: list[Piece] | None, marks: str) -> Line:
            pieces = _with_change_marked(lines[at], _text(rival)) if differs and rival else lines[at]
            return Line(at + 1, pieces, marks)

        before, after = None, None
        if one is not None:
            marks = "removed" * differs + " unrun" * (one + 1 in unrun)
            before = line(left, one, None if other is None else right[other], marks)
        if other is not None:
            marks = "added" * differs + " by-model" * (other + 1 in by_model)
            after = line(right, other, None if one is None else left[one], marks)
        return before, after

    def hunks() -> Iterator[Hunk]:
        too_long = max(len(left), len(right)) > _MOST_ALIGNED
        for tag, *ends in [("replace", 0, len(left), 0, len(right))] if too_long else matcher.get_opcodes():
            pairs = itertools.zip_longest(range(*ends[:2]), range(*ends[2:]))
            rows = [row(one, other, tag != "equal") for one, other in pairs]
            head = _CONTEXT * bool(ends[0] or ends[2])
            tail = len(rows) - _CONTEXT * ((ends[1], ends[3]) != (len(left), len(right)))
            if folds and tag == "equal" and tail - head > _CONTEXT:
                yield from (Hunk(rows[:head]), Hunk(rows[head:tail], is_folded=True), Hunk(rows[tail:]))
            else:
                yield Hunk(rows)

    return [one for one in hunks() if one.rows]
