"""`maxagent leaderboard --serve` as a function. It answers only this machine, and only pages of its own."""

import errno
import gc
import secrets
import socket
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl

import uvicorn
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, RedirectResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from maxagent.errors import InputError
from maxagent.leaderboard.reviews import LONGEST_COMMENT, review
from maxagent.leaderboard.standings import leaderboard
from maxagent.leaderboard.web.digests import Query
from maxagent.leaderboard.web.pages import STATIC, Pages, warm_up
from maxagent.progress import Listener, Update, ignore
from maxagent.runs import DEFAULT_FOLDER, Store

DEFAULT_PORT = 8642

_LOOPBACK = "127.0.0.1"
_OWN_NAMES = (_LOOPBACK, "localhost", "[::1]")  # With any port, since SSH may forward another.
_LARGEST_FORM = 12 * LONGEST_COMMENT + 1000
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'self'; script-src 'self'; connect-src 'self'; "
    "img-src data:; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",
}


async def _guard(request: Request, answer: Callable[[Request], Awaitable[Response]]) -> Response:
    """Another site can point its own name at loopback, or post a form to it."""
    host, origin = request.headers.get("host", ""), request.headers.get("origin")
    name, _, port = host.rpartition(":")
    if (name if port.isdecimal() else host) not in _OWN_NAMES:
        return PlainTextResponse(f"Open the leaderboard as {_LOOPBACK} or localhost.", 403)
    if origin != f"http://{host}" and (origin or request.method not in ("GET", "HEAD")):
        return PlainTextResponse("The leaderboard takes requests only from its own pages.", 403)
    response = await answer(request)
    response.headers.update(_HEADERS)
    return response


class _Site:
    def __init__(self, folder: Path) -> None:
        self._folder, self._token = folder, secrets.token_urlsafe(24)

    def page(self, view: Callable[[Pages, Request], tuple[str, Any]]) -> Callable[[Request], Response]:
        def endpoint(request: Request) -> Response:
            with Store(self._folder, create=False) as store:
                pages, revision = Pages(store, self._token), store.revision()
                return HTMLResponse(pages.whole(*view(pages, request), revision=revision))

        return endpoint

    def revision(self, request: Request) -> Response:
        with Store(self._folder, create=False) as store:
            return PlainTextResponse(store.revision())

    def csv(self, request: Request) -> Response:
        board = leaderboard(request.path_params["name"], runs=self._folder)
        disposition = {"Content-Disposition": f'attachment; filename="{board.run}.csv"'}
        return Response(board.to_csv().encode("utf-8-sig"), headers=disposition, media_type="text/csv")

    async def review(self, request: Request) -> Response:
        body = b""
        async for chunk in request.stream():
            if len(body := body + chunk) > _LARGEST_FORM:
                return PlainTextResponse(f"A comment may have {LONGEST_COMMENT:,} characters.", 413)
        form: dict[str, Any] = dict(parse_qsl(body.decode(errors="replace")))
        if not secrets.compare_digest(form.get("token", "").encode(), self._token.encode()):
            return PlainTextResponse(
                "This page is from an earlier server. Go back, copy your comment, and reload.", 403
            )
        arguments = request.path_params["name"], form.get("decision"), form.get("comment", "").replace("\r\n", "\n")
        reviews = await run_in_threadpool(review, *arguments, runs=self._folder)
        return RedirectResponse(f"/candidates/{reviews.candidate}#review", 303)

    def complain(self, request: Request, error: Exception) -> Response:
        message = str(error) if isinstance(error, InputError) else "There is no such page."
        body = (pages := Pages(None, self._token)).render("problem", message=message)  # type: ignore[arg-type]
        return HTMLResponse(pages.whole("Not found", body), 404 if request.method == "GET" else 400)


def _run(pages: Pages, request: Request) -> tuple[str, Any]:
    run, given = pages.store.run(request.path_params["name"], ("evolve", "check", "migrate")), request.query_params
    return run.subject, pages.migration(run, given.get("file")) if run.kind == "migrate" else pages.run(
        run, Query.read(given)
    )


def _candidate(pages: Pages, request: Request) -> tuple[str, Any]:
    candidate = pages.store.candidate(request.path_params["name"])
    return candidate.id, pages.candidate(candidate, request.query_params.get("against", "").strip() or "parent")


def application(runs: str | Path) -> Starlette:
    site = _Site(Path(runs))
    routes = [
        Route("/", site.page(lambda pages, request: ("Runs", pages.index()))),
        Route("/revision", site.revision),
        Route("/runs/{name}", site.page(_run)),
        Route("/runs/{name}/standings.csv", site.csv),
        Route("/candidates/{name}", site.page(_candidate)),
        Route("/candidates/{name}/reviews", site.review, methods=["POST"]),
        Mount("/static", StaticFiles(directory=STATIC)),
    ]
    handlers: Any = {InputError: site.complain, 404: site.complain}
    return Starlette(routes=routes, middleware=[Middleware(BaseHTTPMiddleware, _guard)], exception_handlers=handlers)


def serve_leaderboard(
    run: str | None = None,
    *,
    port: int | None = None,
    runs: str | Path = DEFAULT_FOLDER,
    on_progress: Listener = ignore,
) -> None:
    """Serve until interrupted. The first update's message is the address of `run`'s page, or of the list of runs."""
    with Store(runs, create=False) as store:
        path = f"/runs/{store.run(run, ('evolve', 'check', 'migrate')).id}" if run is not None else "/"
    with _listening(port) as listener:
        warm_up()
        gc.freeze()  # A page's thousands of rows set off full collections, which would walk every import each time.
        on_progress(Update(f"http://{_LOOPBACK}:{listener.getsockname()[1]}{path}", notable=True))
        config = uvicorn.Config(application(runs), log_level="warning", lifespan="off", timeout_graceful_shutdown=2)
        uvicorn.Server(config).run([listener])


def _listening(port: int | None) -> socket.socket:
    """Without a `port`, the usual one if it is free, and else any."""
    try:
        listener = socket.create_server((_LOOPBACK, DEFAULT_PORT if port is None else port))
    except (OSError, OverflowError) as error:
        if port is None and getattr(error, "errno", None) == errno.EADDRINUSE:
            return _listening(0)
        raise InputError(
            f"Cannot listen on port {port or DEFAULT_PORT} ({error}). Choose another with --port."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
