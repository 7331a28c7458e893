"""How maxagent learns which step of its work a child did not survive.

A child announces each step, or stage, before it begins. If the child dies, the next one is told to leave that out.
"""

# By a stage's name, how it ended an earlier child, as in "ran out of memory".
FatalStages = dict[str, str]

HANG_FILE = ".hang"  # A child that had to be ended in native code leaves its traceback here.
