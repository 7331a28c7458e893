"""The reference cards in `cards/`, and which of their sections bear on a verdict.

A section starts with `## Title`. If `<!-- when: a, b -->` follows, it is only for those bounds, rules or verdicts.
"""

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

FOLDER = Path(__file__).with_name("cards")
FIRST_DRAFT = "first-draft"  # The occasion when there is no verdict yet.


@dataclass(frozen=True)
class Section:
    title: str
    text: str
    occasions: frozenset[str]


@functools.cache
def _sections(card: str) -> list[Section]:
    sections = []
    for part in re.split(r"(?m)^## ", (FOLDER / f"{card}.md").read_text(encoding="utf-8"))[1:]:
        title, _, body = part.partition("\n")
        occasions = "".join(re.findall(r"<!-- when: (.*?) -->", body)).replace(",", " ").split()
        sections.append(Section(title, re.sub(r"<!--.*?-->\n", "", body).strip(), frozenset(occasions)))
    return sections


def sections_for(card: str, result: Mapping[str, Any] | None = None) -> list[Section]:
    present = {FIRST_DRAFT}
    if result is not None:
        facts = result.get("diagnosis", {})
        present = {result["verdict"], facts.get("rule"), facts.get("bound")}
        present |= {"spills"} if (facts.get("spill_share") or 0) > 0.2 else set()
    return [section for section in _sections(card) if not section.occasions or section.occasions & present]
