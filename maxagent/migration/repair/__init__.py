"""Replacing single functions of a migration, and keeping those replacements.

`revision.py` finds what fails and verifies a change, `splicing.py` makes the change, and `earlier_repairs.py` carries
it into the next migration. No code here asks a model: `maxagent.agents` does that.
"""
