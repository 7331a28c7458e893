"""The bodies of the entries in `judge/entries.py`, with a module for each kind of child."""
