"""Asking a model on behalf of one run: within its caps, with patience, and on the record."""

import contextlib
import math
import random
import re
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from maxagent import sandbox
from maxagent.agents.models.provider import LONGEST_REPLY, CallFailed, Provider, Reply
from maxagent.agents.models.settings import ModelSettings
from maxagent.progress import Listener, Update
from maxagent.runs import Call, Run, Store

_ATTEMPTS, _FIRST_WAIT, _LONGEST_WAIT = 4, 1.0, 65.0
_FIRST_PAUSE, _LONGEST_PAUSE = 60.0, 900.0  # After an outage, before the next try.
_CHARACTERS_PER_TOKEN = 2.5  # Fewer than code has, so that a guess errs towards the cap.
_SHORTEST_USEFUL_REPLY = 256
_TOO_LONG = re.compile(r"token count|context (length|size|window)|too (long|large)", re.IGNORECASE)


class Unavailable(Exception):
    """No answer can be had for now, and the user has been told why. The job goes on with rules."""


class Consultant:
    """Several threads may ask at once. A key or a model that is refused from the start raises `sandbox.Outage`."""

    def __init__(self, settings: ModelSettings, folder: Path, run: Run, on_progress: Listener) -> None:
        self.models, self.run = settings.models, run
        self._settings, self._folder, self._on_progress = settings, folder, on_progress
        self._provider: Provider | None = None
        self._lock = threading.Lock()
        self._reserved: list[tuple[int, float]] = []  # The most tokens and dollars that each open call may use.
        with Store(folder) as store:
            self._answered = {call.model for call in store.calls.of(run) if call.is_finished}
        self._paused_until, self._pause = 0.0, _FIRST_PAUSE
        self.trouble: str | None = None

    @property
    def is_available(self) -> bool:
        return time.monotonic() >= self._paused_until

    @property
    def seconds_away(self) -> float:
        """Until it may be asked again. Infinite once a cap is reached."""
        return max(0.0, self._paused_until - time.monotonic())

    def ask(self, purpose: str, prompt: str, model: str) -> Call:
        """A call with this `purpose` that was finished before is not made again. Check its `flaw` before use."""
        with Store(self._folder) as store:
            if known := store.calls.finished(self.run, purpose):
                return known
        if not self.is_available:
            raise Unavailable(self.trouble)
        provider = self._connected()
        with self._allowance(model, prompt) as most_tokens:
            for attempt in range(1, _ATTEMPTS + 1):
                try:
                    reply = provider.complete(model, prompt, most_tokens)
                except CallFailed as failure:
                    problem = self._without_key(" ".join(str(failure).split()))[:600]
                    call = self._record(purpose, prompt, model, Reply("", 0, 0, problem), is_finished=False)
                    if not failure.may_pass:
                        return self._refused(call, failure.status)
                    if failure.wait > _LONGEST_WAIT:
                        trouble = f"{model} cannot be asked again until {_time_in(failure.wait)} ({problem})"
                        raise self._gone(trouble, failure.wait) from None
                    if attempt == _ATTEMPTS:
                        break
                    wait = max(failure.wait, _FIRST_WAIT * 2 ** (attempt - 1) * random.uniform(1, 1.5))
                    self._on_progress(Update(f"{model} failed ({problem}); trying again in {wait:.0f} s"))
                    time.sleep(wait)
                else:
                    self._answered.add(model)
                    self._pause = _FIRST_PAUSE
                    if reply.was_prompt_cut:
                        raise self._with_short_context(self._record(purpose, prompt, model, reply, is_finished=False))
                    return self._record(purpose, prompt, model, reply)
        self._pause, pause = min(2 * self._pause, _LONGEST_PAUSE), self._pause
        raise self._gone(f"{model} is not answering ({problem})", pause)

    def note(self, call: Call, outcome: str) -> None:
        with Store(self._folder) as store:
            store.calls.set_outcome(call, outcome)

    def _connected(self) -> Provider:
        with self._lock:
            if self._provider is None:  # Each is slow to import.
                if self._settings.endpoint:
                    from maxagent.agents.models.compatible import CompatibleServer

                    self._provider = CompatibleServer(self._settings.endpoint, self._settings.timeout)
                else:
                    from maxagent.agents.models.gemini import Gemini

                    self._provider = Gemini(self._settings.timeout)
                where = f"{', '.join(self.models)} at {self._provider.name}"
                self._on_progress(Update(f"Source code will be sent to {where}. --no-llm sends nothing.", notable=True))
            return self._provider

    @contextlib.contextmanager
    def _allowance(self, model: str, prompt: str) -> Iterator[int | None]:
        """How long a reply the caps leave room for, if that is less than usual."""
        settings, read = self._settings, _guess_tokens(prompt)
        with self._lock, Store(self._folder) as store:
            used = store.calls.usage(runs := store.runs_of_job(self.run))
            tokens = used.input_tokens + used.output_tokens + sum(tokens for tokens, _ in self._reserved)
            rooms = {f"--max-tokens {settings.max_tokens}": float(settings.max_tokens - tokens - read)}
            if settings.max_cost:
                left = settings.max_cost - (used.cost or 0) - sum(cost for _, cost in self._reserved)
                left -= sum(settings.cost(*one) or 0 for one in [(model, read, 0), *store.calls.unpriced(runs)])
                rooms[f"--max-cost {settings.max_cost:g}"] = left / (settings.cost(model, 0, 1) or 1e-18)
            cap, usual = min(rooms, key=lambda name: rooms[name]), settings.reply_tokens or LONGEST_REPLY
            most = int(min(rooms[cap], usual))
            if most < min(usual, _SHORTEST_USEFUL_REPLY):
                if self._reserved:  # The open calls may well use less than they could.
                    raise Unavailable(f"{cap} leaves no room for two calls at once")
                raise self._gone(f"The cap of {cap} leaves no room for another call", math.inf)
            self._reserved.append(reservation := (read + most, settings.cost(model, read, most) or 0))
        try:
            yield most if most < usual else settings.reply_tokens
        finally:
            with self._lock:
                self._reserved.remove(reservation)

    def _refused(self, call: Call, status: int | None) -> Call:
        if status in (400, 413, 422) and _TOO_LONG.search(call.flaw or ""):
            return call
        if call.model not in self._answered:
            raise sandbox.Outage(
                f"{self._connected().name} refused {call.model}: {call.flaw} "
                "Check the key and --model, or pass --no-llm."
            )
        if status in (401, 402, 403, 404) or "API key" in (call.flaw or ""):
            raise self._gone(f"{call.model} is now refused ({call.flaw})", _LONGEST_PAUSE)
        return call  # Something else about this prompt.

    def _with_short_context(self, call: Call) -> Unavailable:
        """The call is left unfinished, so that it is made again once the server has been set up for it."""
        fix = "give the server a longer context, in Ollama with OLLAMA_CONTEXT_LENGTH"
        return self._gone(f"{call.model} cannot be used: {call.flaw}; {fix}", _LONGEST_PAUSE)

    def _gone(self, trouble: str, seconds: float) -> Unavailable:
        if self.is_available:
            self._on_progress(Update(f"{trouble}. Going on with rules.", notable=True))
        self.trouble, self._paused_until = trouble, max(self._paused_until, time.monotonic() + seconds)
        return Unavailable(trouble)

    def _record(self, purpose: str, prompt: str, model: str, reply: Reply, is_finished: bool = True) -> Call:
        read = _guess_tokens(prompt) if reply.input_tokens is None else reply.input_tokens
        written = _guess_tokens(reply.text) if reply.output_tokens is None else reply.output_tokens
        with Store(self._folder) as store:
            return store.calls.add(
                self.run,
                purpose=purpose,
                model=model,
                prompt=self._without_key(prompt),
                reply=self._without_key(reply.text),
                is_finished=is_finished,
                flaw=reply.flaw or (None if reply.text.strip() else "it was empty"),
                input_tokens=read,
                output_tokens=written,
                cost=self._settings.cost(model, read, written),
            )

    def _without_key(self, text: str) -> str:
        """A provider may quote it in an error. Local servers take placeholders such as `none`, which are no secret."""
        key = self._provider and self._provider.key
        text = text.encode(errors="replace").decode()  # JSON can carry half a surrogate pair, and SQLite cannot.
        return text.replace(key, "[key]") if key and len(key) >= 8 else text


def _time_in(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M %Z", time.localtime(time.time() + seconds + 59))


def _guess_tokens(text: str) -> int:
    return math.ceil(len(text) / _CHARACTERS_PER_TOKEN)
