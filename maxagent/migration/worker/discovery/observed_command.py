"""The child that runs the user's own command, with a call recorder in every Python process that it starts."""

import os
import subprocess
from pathlib import Path

from maxagent.migration.protocol.calls import RecordCallsRequest
from maxagent.migration.protocol.import_paths import import_paths
from maxagent.migration.worker.discovery.call_recorder import CallRecorder
from maxagent.sandbox.environment import IMPORT_THIS_MAXAGENT


def record_calls(request: RecordCallsRequest) -> None:
    """Run the command. The examples that it makes are written to the working folder, however it ends."""
    scratch = Path.cwd()
    hooks = scratch / "hooks"
    hooks.mkdir()
    arguments = str(request.root), request.package, str(scratch), request.included
    # Python imports a module of this name as it starts, if one is on its path.
    (hooks / "sitecustomize.py").write_text(
        f"{IMPORT_THIS_MAXAGENT}\n"
        f"from {CallRecorder.__module__} import {CallRecorder.__name__}\n"
        f"{CallRecorder.__name__}{arguments!r}.install()\n"
    )
    environment = {**os.environ, **request.variables}
    environment["PATH"] = os.pathsep.join([str(request.python.parent), environment.get("PATH", "")])
    folders = [str(hooks), *import_paths(request.root), str(scratch), environment["PYTHONPATH"]]
    environment["PYTHONPATH"] = os.pathsep.join(folders)
    subprocess.run(request.words, cwd=request.root, env=environment, check=False)
