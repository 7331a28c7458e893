"""The longer reports that commands print. Those of verdicts and standings are in `leaderboard.terminal`."""
