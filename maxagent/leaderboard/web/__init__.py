"""The leaderboard as web pages: served from the store, or written as one file."""

from maxagent.leaderboard.web.report import html_report
from maxagent.leaderboard.web.server import serve_leaderboard

__all__ = ["html_report", "serve_leaderboard"]
