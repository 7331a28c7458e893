"""Who may use the server: whoever holds its token, from its own pages, under a name that means this machine."""

import secrets
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from starlette.requests import Request
from starlette.responses import PlainTextResponse, RedirectResponse, Response

LOOPBACK = "127.0.0.1"

_OWN_NAMES = (LOOPBACK, "localhost", "[::1]")  # With any port, since SSH may forward another.

Handler = Callable[[Request], Awaitable[Response]]


@dataclass(frozen=True)
class Guard:
    """Middleware that admits requests. `ask_for_link` answers one that has no token, or that of another server."""

    token: str
    ask_for_link: Handler

    async def __call__(self, request: Request, answer: Handler) -> Response:
        host = request.headers.get("host", "")
        name, _, port = host.rpartition(":")
        if not port.isdecimal():
            name, port = host, "80"
        if name not in _OWN_NAMES:  # Another site can point its own name at loopback.
            return PlainTextResponse(f"Open the leaderboard as {LOOPBACK} or localhost.", 403)
        if _is_from_elsewhere(request, host):
            return PlainTextResponse("The leaderboard takes requests only from its own pages.", 403)
        cookie = f"maxagent-{port}"  # A browser keeps one set of cookies for all of a host's ports.
        if self._is_token(request.query_params.get("token")):
            response = _without_token(request) if _is_navigation(request) else await answer(request)
            # Under `strict`, a link that was clicked in a notebook or a web terminal would arrive without the cookie.
            response.set_cookie(cookie, self.token, httponly=True, samesite="lax")
            return response
        if self._is_token(request.cookies.get(cookie)):
            return await answer(request)
        return await self.ask_for_link(request)

    def _is_token(self, given: str | None) -> bool:
        return secrets.compare_digest((given or "").encode(), self.token.encode())


def _is_from_elsewhere(request: Request, host: str) -> bool:
    """Whether another site may have sent it. One on another port of this machine would send the cookie too."""
    origin = request.headers.get("origin")
    if origin is None:  # A browser leaves it out only of requests that read.
        return request.method not in ("GET", "HEAD")
    return origin != f"http://{host}"


def _is_navigation(request: Request) -> bool:
    return request.method == "GET" and "text/html" in request.headers.get("accept", "")


def _without_token(request: Request) -> Response:
    """A redirect that keeps the token out of any address that is copied, bookmarked or sent as a referrer."""
    return RedirectResponse(request.url.remove_query_params("token"), 303)
