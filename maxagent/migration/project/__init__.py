"""Reading `SRC` and writing `OUT`.

`tree.py` reads the source, and `commands.py` copies it for a user's command to run in. `destination.py` writes `OUT`,
whose `manifest.py` and `layout.py` say what is the migration's own. `checked_code.py` reads it back, `edits.py`
merges the user's edits into a new migration, and `origin.py` finds the source of an `OUT` again.
"""
