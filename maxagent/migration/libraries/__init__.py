"""Following a model into the installed libraries that `--include` names.

The excerpts are cut in a child, by `worker/libraries/`. `protocol/plumbing.py` lists what is replaced, not migrated.
"""
