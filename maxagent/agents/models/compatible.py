"""Any server that speaks OpenAI's chat completions, such as vLLM, llama.cpp or Ollama."""

import os
import re
import urllib.parse

import httpx2
from pydantic import BaseModel, Field, ValidationError

from maxagent.agents.models.provider import TRUNCATED, CallFailed, Reply, wait_asked_in
from maxagent.agents.models.settings import require_plain_key

_FLAWS = {"length": TRUNCATED, "content_filter": "the provider blocked it"}
# Tokenizers split text into such pieces before they split it further, so a prompt has about this many tokens at least.
_PIECE = re.compile(r"[^\sA-Za-z0-9]?[A-Za-z]+|[0-9]+|[^\sA-Za-z0-9]+")
_LEAST_TOKENS_PER_PIECE = 0.9
_LEAST_CHARACTERS_PER_TOKEN = 2.5
_FULL_CONTEXTS = {2**power - spare for power in range(11, 18) for spare in (0, 1)}


class _Message(BaseModel):
    content: str | None = None


class _Choice(BaseModel):
    message: _Message
    finish_reason: str | None = None


class _Usage(BaseModel):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class _Completion(BaseModel):
    choices: list[_Choice] = Field(min_length=1)
    usage: _Usage | None = None


class CompatibleServer:
    def __init__(self, endpoint: str, timeout: float) -> None:
        self.name, self.key, self._timeout = endpoint, os.environ.get("OPENAI_API_KEY", "").strip() or None, timeout
        require_plain_key(self.key, "OPENAI_API_KEY")
        base = endpoint.rstrip("/").removesuffix("/chat/completions")
        self._url = f"{base}{'' if urllib.parse.urlsplit(base).path else '/v1'}/chat/completions"
        self._most_read: dict[str, int] = {}

    def complete(self, model: str, prompt: str, most_tokens: int | None) -> Reply:
        # A server with a short context refuses a limit that would not fit, so none is sent unless it is needed.
        limit = {"max_tokens": most_tokens} if most_tokens else {}
        body = {"model": model, "messages": [{"role": "user", "content": prompt}], **limit}
        headers = {"Authorization": f"Bearer {self.key}"} if self.key else {}
        try:
            response = httpx2.post(self._url, json=body, headers=headers, timeout=self._timeout)
        except (httpx2.HTTPError, httpx2.InvalidURL, UnicodeError) as error:
            raise CallFailed(f"{type(error).__name__}: {error}") from None
        if not response.is_success:
            status = response.status_code
            raise CallFailed(f"{status} {_complaint(response)}", status, wait_asked_in(response.text, response.headers))
        try:
            completion = _Completion.model_validate_json(response.content)
        except ValidationError:
            raise CallFailed(f"the answer is no chat completion: {response.text[:200]!r}") from None
        choice, usage = completion.choices[0], completion.usage or _Usage()
        text = (choice.message.content or "").rpartition("</think>")[2]
        flaw = _FLAWS.get(choice.finish_reason or "")
        if cut := self._sign_of_a_cut(model, prompt, usage.prompt_tokens or 0):
            return Reply(text, usage.prompt_tokens, usage.completion_tokens, cut, was_prompt_cut=True)
        return Reply(text, usage.prompt_tokens, usage.completion_tokens, flaw)

    def _sign_of_a_cut(self, model: str, prompt: str, read: int) -> str | None:
        """Ollama drops what does not fit its context, and says so only by the count of the tokens that it `read`."""
        least = int(_LEAST_TOKENS_PER_PIECE * len(_PIECE.findall(prompt)))
        if 0 < read < least:
            return f"the server read only {read:,} tokens of a prompt that has over {least:,}"
        # A smaller cut shows as a count that just fills a context, unless the model has been seen to take more.
        is_longest = read >= self._most_read.get(model, 0)
        if is_longest and read in _FULL_CONTEXTS and len(prompt) > _LEAST_CHARACTERS_PER_TOKEN * read:
            return f"the server read only {read:,} tokens of the prompt, which is all that its context holds"
        if is_longest:
            self._most_read[model] = read
        return None


def _complaint(response: httpx2.Response) -> str:
    try:
        return str(response.json()["error"]["message"])
    except (ValueError, KeyError, TypeError):
        return response.text[:500]
