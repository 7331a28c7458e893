"""The reference cards in `cards/`, which are short manuals for a model, and which of their sections to show it.

A section starts with `## Title`. If `<!-- when: a, b -->` follows, it is shown only on those occasions. An occasion is
a verdict, a rule that a kernel broke, what bounds its time, `spills`, or `first-draft` before there is any verdict.
"""

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

FOLDER = Path(__file__).with_name("cards")

_CARD_BY_BACKEND = {"tpu": "pallas_tpu", "gpu": "mosaic_gpu", "amd": "flydsl"}
_NOTABLE_SPILL_SHARE = 0.2


@dataclass(frozen=True)
class CardSection:
    """One section of a card. Without `occasions`, it is always shown."""

    title: str
    text: str
    occasions: frozenset[str]


def card_of(backend: str) -> str:
    """The name of the card on writing kernels for a back end. A CPU runs the same Pallas as a TPU."""
    return _CARD_BY_BACKEND.get(backend, "pallas_tpu")


def sections_for(card: str, result: Mapping[str, Any] | None = None) -> list[CardSection]:
    """The sections of a card that bear on a kernel's result, or without one on a first draft."""
    occasions = {"first-draft"} if result is None else _occasions_in(result)
    return [section for section in _read_card(card) if not section.occasions or section.occasions & occasions]


def _occasions_in(result: Mapping[str, Any]) -> set[str]:
    diagnosis = result.get("diagnosis", {})
    occasions = {result["verdict"], diagnosis.get("rule"), diagnosis.get("bound")} - {None}
    if (diagnosis.get("spill_share") or 0) > _NOTABLE_SPILL_SHARE:
        occasions.add("spills")
    return occasions


@functools.cache
def _read_card(card: str) -> list[CardSection]:
    _, *parts = re.split(r"(?m)^## ", (FOLDER / f"{card}.md").read_text(encoding="utf-8"))
    sections = []
    for part in parts:
        title, _, body = part.partition("\n")
        occasions = "".join(re.findall(r"<!-- when: (.*?) -->", body)).replace(",", " ").split()
        without_comments = re.sub(r"<!--.*?-->\n", "", body).strip()
        sections.append(CardSection(title, without_comments, frozenset(occasions)))
    return sections
