"""Gemini through google-genai, with an API key or on Vertex AI.

It uses `generate_content`, which both services have, and which says why a reply was blocked or cut off.
"""

from google import genai
from google.auth.exceptions import GoogleAuthError, TransportError
from google.genai import errors, types

from maxagent.agents.models.provider import LONGEST_REPLY, TRUNCATED, CallFailed, Completion, requested_wait
from maxagent.agents.models.settings import HOW_TO_GET_A_MODEL, gemini_key, has_gemini, require_plain_key, uses_vertex
from maxagent.errors import InputError


class Gemini:
    """The default provider. The environment chooses between the Gemini API and Vertex AI."""

    def __init__(self, timeout: float) -> None:
        if not has_gemini():
            raise InputError(f"There is no key for Gemini. {HOW_TO_GET_A_MODEL}, or pass --no-llm.")
        self.name = "Vertex AI" if uses_vertex() else "Google's Gemini API"
        self.key = gemini_key()
        require_plain_key(self.key, "GEMINI_API_KEY")
        # Without a time-out the SDK waits for ever. On Vertex it chooses between a key and a project itself.
        options = types.HttpOptions(timeout=max(1, round(1000 * timeout)))
        try:
            key = None if uses_vertex() else self.key
            self._client = genai.Client(vertexai=uses_vertex(), api_key=key, http_options=options)
        except (ValueError, GoogleAuthError) as error:
            raise InputError(f"Cannot use {self.name}: {error} Set GOOGLE_CLOUD_PROJECT and log in.") from None

    def complete(self, model: str, prompt: str, most_tokens: int | None) -> Completion:
        """The SDK would continue a paused reply without end. Here every further request comes out of `most_tokens`."""
        room = most_tokens or LONGEST_REPLY
        reply, continuation = self._request(model, prompt, room, None)
        latest = reply
        while continuation and latest.input_tokens and latest.output_tokens:
            room -= latest.output_tokens + latest.input_tokens  # The prompt is read, and billed, again.
            if room <= 0:
                break
            try:
                latest, continuation = self._request(model, prompt, room, continuation)
            except CallFailed:  # What came before has been paid for, and must be counted.
                break
            reply = Completion(
                reply.text + latest.text,
                (reply.input_tokens or 0) + (latest.input_tokens or 0),
                (reply.output_tokens or 0) + (latest.output_tokens or 0),
                latest.flaw,
            )
        return reply

    def _request(
        self, model: str, prompt: str, room: int, continuation: bytes | None
    ) -> tuple[Completion, bytes | None]:
        """Make one request. Returns its completion and, if the reply was paused, the token that continues it."""
        config = types.GenerateContentConfig(
            max_output_tokens=room,
            automatic_continuation=False,
            continuation_token=continuation,
            automatic_function_calling=types.AutomaticFunctionCallingConfig(disable=True),
        )
        try:
            response = self._client.models.generate_content(model=model, contents=prompt, config=config)
        except errors.APIError as error:
            wait = requested_wait(str(error.details), getattr(error.response, "headers", {}))
            raise CallFailed(f"{error.code} {error.message or error.status}", error.code, wait) from None
        except Exception as error:  # The SDK lets through the errors of several HTTP libraries, and of JSON.
            is_login = isinstance(error, GoogleAuthError) and not isinstance(error, TransportError)
            raise CallFailed(f"{type(error).__name__}: {error}", 401 if is_login else None) from None
        candidate = (response.candidates or [types.Candidate()])[0]
        is_paused = candidate.finish_reason == types.FinishReason.CONTINUATION
        return _completion_of(response, candidate), candidate.continuation_token if is_paused else None


def _completion_of(response: types.GenerateContentResponse, candidate: types.Candidate) -> Completion:
    parts = (candidate.content and candidate.content.parts) or []
    text = "".join(part.text for part in parts if part.text and not part.thought)
    flaw = _flaw_of(response, candidate)
    if (usage := response.usage_metadata) is None:
        return Completion(text, None, None, flaw)
    written = (usage.candidates_token_count or 0) + (usage.thoughts_token_count or 0)
    return Completion(text, usage.prompt_token_count, written, flaw)


def _flaw_of(response: types.GenerateContentResponse, candidate: types.Candidate) -> str | None:
    """Why the text cannot be used, if the prompt was blocked or the reply did not reach its end."""
    block_reason = response.prompt_feedback.block_reason if response.prompt_feedback else None
    ending = block_reason or candidate.finish_reason
    if not ending or ending.name in ("STOP", "FINISH_REASON_UNSPECIFIED"):
        return None
    if ending.name in ("MAX_TOKENS", "CONTINUATION"):
        return TRUNCATED
    return f"the provider blocked it ({ending.name})"
