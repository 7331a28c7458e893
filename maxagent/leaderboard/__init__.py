"""Views of what is in the run store."""

from maxagent.leaderboard.standings import Diff, Leaderboard, diff, leaderboard

__all__ = ["Diff", "Leaderboard", "diff", "leaderboard"]
