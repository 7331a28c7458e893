"""Install maxagent as a user would, from a wheel and from a git URL, and run the README's commands.

    python evals/common/installation.py PYTHON... [--short] [--only wheel|git]

Each PYTHON gets a new virtual environment, which pip fills. It also sees what that interpreter already has,
so one with a CPU build of PyTorch saves gigabytes. The git URL is this clone's, so it installs the last commit.
`--short` gives each search four evaluations at a small shape, since checking a large winner takes minutes.
"""

import argparse
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

ROOT = Path(__file__).parents[2].resolve()
SHORT_SEARCH = "--evaluations 4 --shape 128x128x128"


def readme_commands(is_short):
    commands = re.findall(r"^maxagent (?=\w+(?: .*)?$).*", "".join(_code_blocks()), re.MULTILINE)
    if is_short:
        commands = [re.sub(r"--evaluations \d+", SHORT_SEARCH, line) for line in commands]
    assert commands, "The README has no commands."
    return [shlex.split(command, comments=True) for command in commands]


def _code_blocks():
    return re.findall(r"```sh\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)


def requirements(scratch):
    subprocess.run([sys.executable, "-m", "build", "-q", "--wheel", "--no-isolation", "-o", scratch, ROOT], check=True)
    head = subprocess.check_output(["git", "-C", ROOT, "rev-parse", "HEAD"], text=True).strip()
    url = ROOT.as_uri().replace("file://", "git+file://localhost")  # Older releases of pip want a host.
    return {"wheel": f"{next(scratch.glob('*.whl'))}[rocm]", "git": f"maxagent[rocm] @ {url}@{head}"}


def serve(command, folder):
    """What went wrong, if the server does not give its first page and then stop when asked."""
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = next((found[0] for line in server.stdout if (found := re.search(r"http://\S+", line))), None)
            if url is None:
                return "It printed no address."
            # The link's token becomes a cookie.
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), urllib.request.HTTPCookieProcessor())
            return None if b"<table" in opener.open(url, timeout=60).read() else "Its page has no table."
        except OSError as error:
            return str(error)
        finally:
            server.send_signal(signal.SIGINT)


def run(command, folder):
    """What went wrong, if anything did. A doctor that has a fix to offer counts."""
    if "--serve" in command:
        return serve(command, folder)
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    has_failed = done.returncode or "To mend" in done.stdout
    return (done.stdout + done.stderr)[-3000:] if has_failed else None


def try_python(python, sources, commands):
    """Print each command's result, and return the number that failed."""
    failures = 0
    with tempfile.TemporaryDirectory() as scratch:
        subprocess.run([python, "-m", "venv", "--system-site-packages", f"{scratch}/venv"], check=True)
        programs = Path(scratch, "venv/bin")
        version = subprocess.check_output([programs / "python", "--version"], text=True).strip()
        for kind, requirement in sources.items():
            subprocess.run([programs / "pip", "install", "--quiet", requirement], check=True)
            installed = subprocess.check_output([programs / "pip", "list", "--format=freeze"], text=True)
            print(f"{version}, {kind}:", *re.findall(r"^(?:jax|flax|torch)==.*", installed, re.MULTILINE), flush=True)
            folder = Path(scratch, kind)
            shutil.copytree(ROOT / "examples", folder / "examples")
            for name, *arguments in commands:
                start = time.monotonic()
                problem = run([programs / name, *arguments], folder)
                verdict = "FAILED" if problem else "ran"
                print(f"  {verdict} in {time.monotonic() - start:.0f} s: {name}", *arguments, flush=True)
                if problem:
                    failures += 1
                    print(problem, flush=True)
            subprocess.run([programs / "pip", "uninstall", "--quiet", "--yes", "maxagent"], check=True)
    return failures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pythons", nargs="+")
    parser.add_argument("--short", action="store_true")
    parser.add_argument("--only", choices=("wheel", "git"))
    options = parser.parse_args()
    commands = readme_commands(options.short)
    with tempfile.TemporaryDirectory() as scratch:
        sources = {kind: source for kind, source in requirements(Path(scratch)).items() if options.only in (None, kind)}
        failures = sum(try_python(python, sources, commands) for python in options.pythons)
    total = len(options.pythons) * len(sources) * len(commands)
    print(f"{total - failures} of {total} commands ran.")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
