"""Views of what is in the run store: as data here, for a terminal in `terminal.py`, and as pages in `web`."""

from maxagent.leaderboard.board import Diff, Leaderboard, diff, leaderboard

__all__ = ["Diff", "Leaderboard", "diff", "leaderboard"]
