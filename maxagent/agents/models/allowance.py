"""Holding a job's calls to its caps on tokens and cost, while several may be open at once."""

import contextlib
import math
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from maxagent.agents.models.provider import LONGEST_REPLY
from maxagent.agents.models.settings import ModelSettings
from maxagent.runs import Run, Store

_CHARACTERS_PER_TOKEN = 2.5  # Fewer than code has, so that a guess errs towards the cap.
_SHORTEST_USEFUL_REPLY = 256  # Tokens.


class CapReached(Exception):
    """There is no room for a call under `cap`, which is written as its option, as in `--max-tokens 1000`.

    It `is_final` unless other calls are open, which may well use less than they have reserved.
    """

    def __init__(self, cap: str, is_final: bool) -> None:
        super().__init__(cap)
        self.cap = cap
        self.is_final = is_final


@dataclass(frozen=True)
class _Reservation:
    """The most that one open call may use."""

    tokens: int
    dollars: float


class Allowance:
    """What the caps leave of a job's tokens and dollars. The store has what its finished calls used."""

    def __init__(self, settings: ModelSettings, store_folder: Path, run: Run) -> None:
        self._settings = settings
        self._store_folder = store_folder
        self._run = run
        self._lock = threading.Lock()
        self._reservations: list[_Reservation] = []

    @contextlib.contextmanager
    def reserve(self, model: str, prompt: str) -> Iterator[int | None]:
        """Hold room for one call, or raise `CapReached`. Yields the limit to put on the reply, if it needs one."""
        prompt_tokens = guess_tokens(prompt)
        usual_limit = self._settings.reply_tokens or LONGEST_REPLY
        with self._lock:
            room_by_cap = self._room_for_a_reply(model, prompt_tokens)
            tightest_cap = min(room_by_cap, key=lambda cap: room_by_cap[cap])
            limit = int(min(room_by_cap[tightest_cap], usual_limit))
            if limit < min(usual_limit, _SHORTEST_USEFUL_REPLY):
                raise CapReached(tightest_cap, is_final=not self._reservations)
            reservation = _Reservation(prompt_tokens + limit, self._settings.cost(model, prompt_tokens, limit) or 0)
            self._reservations.append(reservation)
        try:
            yield limit if limit < usual_limit else self._settings.reply_tokens
        finally:
            with self._lock:
                self._reservations.remove(reservation)

    def _room_for_a_reply(self, model: str, prompt_tokens: int) -> dict[str, float]:
        """For each cap, how many tokens it leaves for the reply to a prompt."""
        settings = self._settings
        with Store(self._store_folder) as store:
            runs = store.runs_of_job(self._run)
            used, unpriced = store.calls.usage(runs), store.calls.unpriced(runs)

        reserved_tokens = sum(reservation.tokens for reservation in self._reservations)
        tokens_left = settings.max_tokens - used.input_tokens - used.output_tokens - reserved_tokens - prompt_tokens
        room_by_cap = {f"--max-tokens {settings.max_tokens}": float(tokens_left)}

        if settings.max_cost:
            reserved_dollars = sum(reservation.dollars for reservation in self._reservations)
            dollars_left = settings.max_cost - (used.cost or 0) - reserved_dollars
            # Calls that were made before their model had a price are charged at the price that it has now.
            not_yet_charged = [(model, prompt_tokens, 0), *unpriced]
            dollars_left -= sum(settings.cost(name, read, written) or 0 for name, read, written in not_yet_charged)
            dollars_per_token = settings.cost(model, 0, 1) or 1e-18
            room_by_cap[f"--max-cost {settings.max_cost:g}"] = dollars_left / dollars_per_token
        return room_by_cap


def guess_tokens(text: str) -> int:
    """Estimate a text's tokens from its length, erring high."""
    return math.ceil(len(text) / _CHARACTERS_PER_TOKEN)
