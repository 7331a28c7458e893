"""What a child may see of the machine: a few variables and a few folders, both by allow-list."""

import itertools
import os
import sys
from pathlib import Path

PACKAGE = Path(__file__).resolve().parents[1]
# Code for a child. It must run this very copy, whatever else is installed, and may not be able to list its parent.
IMPORT_THIS_MAXAGENT = (
    "import importlib.util, sys; "
    f"spec = importlib.util.spec_from_file_location('maxagent', {str(PACKAGE / '__init__.py')!r}); "
    "sys.modules['maxagent'] = importlib.util.module_from_spec(spec); spec.loader.exec_module(sys.modules['maxagent'])"
)

_INHERITED = ("PATH", "LANG", "LC_ALL", "TZ", "LD_LIBRARY_PATH", "OMP_NUM_THREADS", "OPENBLAS_CORETYPE")
_LIBRARY_FOLDERS = ("site-packages", "dist-packages")
_SYSTEM_PATHS = (
    "/usr /lib /lib64 /bin /nix/store /dev/urandom /dev/random /dev/zero "
    "/etc/ld.so.cache /etc/localtime /etc/passwd /etc/nsswitch.conf /etc/os-release "
    # XLA:CPU and PyTorch size their thread pools and pick their instructions from these.
    "/proc/cpuinfo /proc/meminfo /proc/stat /sys/devices/system /sys/fs/cgroup /sys/kernel/mm"
)


def clean_environment(home: Path) -> dict[str, str]:
    """Variables with no secrets, under which no library looks for cloud metadata."""
    return {
        **{name: os.environ[name] for name in _INHERITED if name in os.environ},
        "HOME": str(home),
        "TMPDIR": str(home),
        "PYTHONPATH": os.pathsep.join(map(str, import_roots())),
        "PYTHONDONTWRITEBYTECODE": "1",
        "PYTHONHASHSEED": "0",  # Children that are compared must loop over a set of strings in the same order.
        "PYTHONUNBUFFERED": "1",
        "PYTHONUTF8": "1",
        "OPENBLAS_THREAD_TIMEOUT": "16",  # In log2 of cycles. By default each idle thread spins for 0.1 s.
        "JAX_PLATFORMS": "cpu",
        "TPU_SKIP_MDS_QUERY": "1",
    }


def import_roots() -> list[Path]:
    """Installed libraries, editable ones and PYTHONPATH, but not the folder where we happened to start."""
    entries = [Path(entry).resolve() for entry in sys.path if entry]
    installed = itertools.dropwhile(lambda entry: entry.name not in _LIBRARY_FOLDERS, entries)
    named = [Path(entry).resolve() for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
    # A checkout of maxagent may hold runs and secrets; the child is given the package alone.
    return [root for root in (*named, *installed) if root != PACKAGE.parent or root.name in _LIBRARY_FOLDERS]


def default_readable() -> list[Path]:
    libraries = [Path(entry) for entry in os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep) if entry]
    # Not the prefixes themselves: a virtual environment may be made right in a project's folder.
    python = [Path(prefix, part) for prefix in (sys.prefix, sys.base_prefix) for part in ("bin", "lib", "pyvenv.cfg")]
    paths = [*map(Path, _SYSTEM_PATHS.split()), *python, *libraries, *import_roots(), PACKAGE]
    home = Path.home().resolve()
    return [path for path in paths if not home.is_relative_to(path.resolve())]
