"""A model server on loopback that says what it is told to. It tests our code, and no model's skill."""

import contextlib
import json
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KEY = "scripted-key-0123456789"
HANG = object()


@dataclass
class Raw:
    """An answer that is not simply a model's text."""

    body: object
    status: int = 200
    headers: dict = field(default_factory=dict)


def error(status, message, **more):
    return Raw({"error": {"code": status, "message": message, **more}}, status)


def gemini(text, ending="STOP", **more):
    parts = [{"text": "Let me think.", "thought": True}, {"text": text}]
    usage = {"promptTokenCount": 1000, "candidatesTokenCount": 70, "thoughtsTokenCount": 30}
    return Raw({"candidates": [{"content": {"parts": parts}, "finishReason": ending, **more}], "usageMetadata": usage})


def chat(text, ending="stop", prompt_tokens=1000):
    usage = {"prompt_tokens": prompt_tokens, "completion_tokens": 100}
    return Raw({"choices": [{"message": {"content": text}, "finish_reason": ending}], "usage": usage})


def code(source, summary="An idea."):
    return f"{summary}\n```python\n{source.strip()}\n```\n"


class Script(ThreadingHTTPServer):
    """`answers` are given in order. After them it answers with `otherwise`."""

    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.answers, self.otherwise, self.prompts, self.requests = [], "I have no idea.", [], []
        self.hanging, self.closing = threading.Event(), threading.Event()


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        script, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        is_chat = "messages" in body
        script.requests.append((self.path, self.headers, body))
        script.prompts.append(body["messages"][0]["content"] if is_chat else body["contents"][0]["parts"][0]["text"])
        answer = script.answers.pop(0) if script.answers else script.otherwise
        if answer is HANG:
            script.hanging.set()
            script.closing.wait(120)
            return
        if not isinstance(answer, Raw):
            answer = chat(answer, prompt_tokens=max(1000, len(script.prompts[-1]) // 3)) if is_chat else gemini(answer)
        content = (answer.body if isinstance(answer.body, str) else json.dumps(answer.body)).encode()
        self.send_response(answer.status)
        for name, value in {
            "Content-Type": "application/json",
            "Content-Length": len(content),
            **answer.headers,
        }.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving():
    with Script() as script:
        threading.Thread(target=script.serve_forever, args=(0.02,), daemon=True).start()
        yield script
        script.closing.set()
        script.shutdown()
