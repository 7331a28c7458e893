"""Asking a language model on behalf of one run: within its caps, with retries, and with every call stored."""

import math
import random
import threading
import time
from pathlib import Path

from maxagent import sandbox
from maxagent.agents.models.allowance import Allowance, CapReached, guess_tokens
from maxagent.agents.models.provider import CallFailed, Completion, Provider, classify_refusal
from maxagent.agents.models.purpose import Purpose
from maxagent.agents.models.settings import ModelSettings
from maxagent.progress import Listener, Update
from maxagent.runs import Call, Run, Store

_ATTEMPTS = 4
_FIRST_WAIT, _LONGEST_WAIT = 1.0, 65.0  # Seconds between the attempts of one call.
_FIRST_PAUSE, _LONGEST_PAUSE = 60.0, 900.0  # Seconds after an outage, before the next call.
_LONGEST_PROBLEM = 600  # Characters.
_SHORTEST_SECRET_KEY = 8  # Local servers take placeholders such as `none`, which are no secret.


class ModelUnavailable(Exception):
    """No answer can be had for now, and the user has been told why. The job goes on with rules."""


class LlmClient:
    """The models of one run. Several threads may ask at once.

    `trouble` says why the models were last unavailable, if they ever were.
    """

    def __init__(self, settings: ModelSettings, store_folder: Path, run: Run, on_progress: Listener) -> None:
        self.models = settings.models
        self.run = run
        self.trouble: str | None = None
        self._settings = settings
        self._store_folder = store_folder
        self._on_progress = on_progress
        self._allowance = Allowance(settings, store_folder, run)
        self._provider: Provider | None = None
        self._provider_lock = threading.Lock()
        self._paused_until = 0.0
        self._next_pause = _FIRST_PAUSE
        with Store(store_folder) as store:
            self._models_that_answered = {call.model for call in store.calls.of(run) if call.is_finished}

    @property
    def is_available(self) -> bool:
        return time.monotonic() >= self._paused_until

    @property
    def seconds_away(self) -> float:
        """How long it is until the models may be asked again. It is infinite once a cap is reached."""
        return max(0.0, self._paused_until - time.monotonic())

    def model_for_turn(self, turn: int) -> str:
        """The models take turns, so that a question which one of them fails goes to the next."""
        return self.models[turn % len(self.models)]

    def ask(self, purpose: Purpose, prompt: str, model: str) -> Call:
        """Put a prompt to a model. Check the call's `flaw` before using its reply.

        `purpose` identifies the question. One that was answered before is not put again, which lets a killed job go on.
        Raises `ModelUnavailable`, or `sandbox.Outage` for a key or a model that is refused from the start.
        """
        with Store(self._store_folder) as store:
            if answered := store.calls.finished(self.run, str(purpose)):
                return answered
        if not self.is_available:
            raise ModelUnavailable(self.trouble)
        provider = self._connect()
        try:
            with self._allowance.reserve(model, prompt) as most_tokens:
                return self._ask_with_retries(provider, purpose, prompt, model, most_tokens)
        except CapReached as reached:
            if reached.is_final:
                raise self._pause(f"The cap of {reached.cap} leaves no room for another call", math.inf) from None
            raise ModelUnavailable(f"{reached.cap} leaves no room for two calls at once") from None

    def record_outcome(self, call: Call, outcome: str) -> None:
        """Store what became of an answer: `KEPT`, or why it was of no use."""
        with Store(self._store_folder) as store:
            store.calls.set_outcome(call, outcome)

    def _connect(self) -> Provider:
        with self._provider_lock:
            if self._provider is None:
                self._provider = _provider_for(self._settings)
                where = f"{', '.join(self.models)} at {self._provider.name}"
                self._on_progress(Update(f"Source code will be sent to {where}. --no-llm sends nothing.", notable=True))
            return self._provider

    def _ask_with_retries(
        self, provider: Provider, purpose: Purpose, prompt: str, model: str, most_tokens: int | None
    ) -> Call:
        for attempt in range(1, _ATTEMPTS + 1):
            try:
                completion = provider.complete(model, prompt, most_tokens)
            except CallFailed as failure:
                problem = self._without_key(" ".join(str(failure).split()))[:_LONGEST_PROBLEM]
                call = self._store_call(purpose, prompt, model, Completion("", 0, 0, problem), is_finished=False)
                if not failure.is_transient:
                    self._raise_unless_the_prompt_is_at_fault(provider, model, failure.status, problem)
                    return call
                if failure.wait > _LONGEST_WAIT:
                    trouble = f"{model} cannot be asked again until {_clock_time_after(failure.wait)} ({problem})"
                    raise self._pause(trouble, failure.wait) from None
                if attempt < _ATTEMPTS:
                    backoff = _FIRST_WAIT * 2 ** (attempt - 1) * random.uniform(1, 1.5)
                    wait = max(failure.wait, backoff)
                    self._on_progress(Update(f"{model} failed ({problem}); trying again in {wait:.0f} s"))
                    time.sleep(wait)
            else:
                return self._accept(purpose, prompt, model, completion)
        pause = self._next_pause
        self._next_pause = min(2 * pause, _LONGEST_PAUSE)
        raise self._pause(f"{model} is not answering ({problem})", pause)

    def _accept(self, purpose: Purpose, prompt: str, model: str, completion: Completion) -> Call:
        self._models_that_answered.add(model)
        self._next_pause = _FIRST_PAUSE
        if not completion.was_prompt_cut:
            return self._store_call(purpose, prompt, model, completion, is_finished=True)
        # The call is left unfinished, so that it is made again once the server has been set up for it.
        self._store_call(purpose, prompt, model, completion, is_finished=False)
        fix = "give the server a longer context, in Ollama with OLLAMA_CONTEXT_LENGTH"
        raise self._pause(f"{model} cannot be used: {completion.flaw}; {fix}", _LONGEST_PAUSE)

    def _raise_unless_the_prompt_is_at_fault(
        self, provider: Provider, model: str, status: int | None, problem: str
    ) -> None:
        """After a refusal that is about one prompt, others may still be put."""
        refusal = classify_refusal(status, problem)
        if refusal == "prompt-too-long":
            return
        if model not in self._models_that_answered:
            raise sandbox.Outage(
                f"{provider.name} refused {model}: {problem} Check the key and --model, or pass --no-llm."
            )
        if refusal == "no-access":
            raise self._pause(f"{model} is now refused ({problem})", _LONGEST_PAUSE)

    def _pause(self, trouble: str, seconds: float) -> ModelUnavailable:
        """Stop asking for a while, and tell the user once. Returns the exception to raise."""
        if self.is_available:
            self._on_progress(Update(f"{trouble}. Going on with rules.", notable=True))
        self.trouble = trouble
        self._paused_until = max(self._paused_until, time.monotonic() + seconds)
        return ModelUnavailable(trouble)

    def _store_call(
        self, purpose: Purpose, prompt: str, model: str, completion: Completion, *, is_finished: bool
    ) -> Call:
        read = guess_tokens(prompt) if completion.input_tokens is None else completion.input_tokens
        written = guess_tokens(completion.text) if completion.output_tokens is None else completion.output_tokens
        flaw = completion.flaw
        if not flaw and not completion.text.strip():
            flaw = "it was empty"
        with Store(self._store_folder) as store:
            return store.calls.add(
                self.run,
                purpose=str(purpose),
                model=model,
                prompt=self._without_key(prompt),
                reply=self._without_key(completion.text),
                is_finished=is_finished,
                flaw=flaw or None,
                input_tokens=read,
                output_tokens=written,
                cost=self._settings.cost(model, read, written),
            )

    def _without_key(self, text: str) -> str:
        """Make a text fit to be stored and shown. A provider may quote the key in an error."""
        text = text.encode(errors="replace").decode()  # JSON can carry half a surrogate pair, and SQLite cannot.
        key = self._provider.key if self._provider else None
        if key and len(key) >= _SHORTEST_SECRET_KEY:
            return text.replace(key, "[key]")
        return text


def _provider_for(settings: ModelSettings) -> Provider:
    # Each provider's library is slow to import, and a job needs only one.
    if settings.endpoint:
        from maxagent.agents.models.compatible import CompatibleServer

        return CompatibleServer(settings.endpoint, settings.timeout)
    from maxagent.agents.models.gemini import Gemini

    return Gemini(settings.timeout)


def _clock_time_after(seconds: float) -> str:
    """The local time after a wait, rounded up to the minute."""
    return time.strftime("%Y-%m-%d %H:%M %Z", time.localtime(time.time() + seconds + 59))
