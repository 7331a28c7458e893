"""What a traced program does: its grid, its blocks and its work. Start at `summary.summarise`."""
