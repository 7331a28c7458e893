"""A PJRT plugin that passes a CPU off as an accelerator, and fails on request. It is imported as `jax_plugins.fake`."""

import json
import os
import shutil
from pathlib import Path


class FakeDevice:
    """Installs the plugin in `folder`, for the children that a test starts."""

    target = "pjrt:fake"

    def __init__(self, folder, monkeypatch):
        self._folder = folder / "jax_plugins"
        self._folder.mkdir(parents=True)
        shutil.copyfile(__file__, self._folder / "fake.py")
        self.behave("works")
        monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)

    def behave(self, *behaviours):
        """One for each start, and the last from then on: "works", "held", or "broken", which cannot compile."""
        (self._folder / "behaviours").write_text(" ".join(behaviours))

    def starts(self):
        """The environment of each process that has started it."""
        return [json.loads(line) for line in (self._folder / "starts").read_text().splitlines()]


def initialize():
    from jax._src import xla_bridge

    xla_bridge.register_backend_factory("fake", _start, priority=-1, fail_quietly=False)


def _start():
    from jax._src import compiler, xla_bridge

    folder = Path(__file__).parent
    with (folder / "starts").open("a") as starts:
        print(json.dumps(dict(os.environ)), file=starts)
    behaviour, *later = (folder / "behaviours").read_text().split()
    (folder / "behaviours").write_text(" ".join(later or [behaviour]))
    if behaviour == "held":
        raise RuntimeError("The device is already in use by process 4242")
    if behaviour == "broken":
        compiler.compile_or_get_cached = _fail
    return xla_bridge.make_cpu_client()


def _fail(*arguments, **options):
    raise RuntimeError("INTERNAL: the assembler was not found")
