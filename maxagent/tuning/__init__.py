"""Tuning the block sizes of a kernel that stays where and as it is.

Start reading at `api.tune`. It finds the kernel's knobs (`discovery`), writes a thin kernel file that calls the user's
function with them (`thin_kernel`), and gives that to an ordinary search. `changes` turns a candidate of that search
back into a patch or a call, which takes the new blocks only at the shapes that were checked (`guards`).
"""

from maxagent.tuning.api import TuneResult, tune
from maxagent.tuning.changes import Change, change_for

__all__ = ["Change", "TuneResult", "change_for", "tune"]
