"""An entry that plays a device which takes a while to start."""

import time

from maxagent import sandbox


@sandbox.entry()
def start(request: float) -> str:
    time.sleep(request)
    return "up"
