"""Taking local paths, and the user's name in them, out of what is shared."""

import os
import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

ELLIPSIS = "…"

# One name within a path.
_NAME = r"""[^\s/\\'"`<>|,;:()\[\]{}]+"""
# Not in a URL, a relative path, a division or a closing tag, but perhaps after `-I` or an escaped newline.
_START = r"(?:(?<![\w/.)\]}<*~…])|(?<=-[A-Z])|(?<=\\[nt]))"
# What may stand before the first slash: a URL's scheme, a home folder, or steps upward.
_ROOT = r"(?:file://|~[\w.-]*|\.\.(?:/\.\.)*)"
_HOMES = ("/home", "/Users")
_UNIVERSAL_PATHS = ("/dev/null", "/usr/bin/env")


class PathHider:
    """Cuts each path in a text down to its last name: `/home/ann/src/model.py` becomes `…/model.py`.

    Where a path with spaces or punctuation ends cannot be seen, so give those that are `known`.
    """

    def __init__(self, known: Iterable[str | Path] = ()) -> None:
        self._home = Path(os.path.expanduser("~"))  # noqa: PTH111 (Path.home raises for a user without one)
        paths = [Path(path) for path in (*known, self._home, Path.cwd()) if Path(path).is_absolute()]
        folders = {str(folder) for path in paths for folder in (path, *path.parents)}
        # `/tmp` alone gives nothing away, and in code it may be a division.
        folders = {folder for folder in folders if not re.fullmatch(r"/\w*", folder)}
        longest_first = [rf"{re.escape(folder)}(?![\w-]|\.\w)" for folder in sorted(folders, key=len, reverse=True)]
        # A path begins with a known folder, with a root and one name, or with two names.
        head = "|".join([*longest_first, rf"{_ROOT}/{_NAME}", rf"/{_NAME}/{_NAME}"])
        # Between quotes it may hold spaces, since the closing quote shows its end.
        quoted = rf"""(?<=['"`])/{_NAME}/(?:[^'"`\n:]|'(?=\w))+(?=['"`](?!\w))"""
        self._pattern = re.compile(rf"{quoted}|{_START}(?:{head})(?:/+{_NAME})*")

    def __call__(self, text: str) -> str:
        return self._pattern.sub(self._shortened, text) if "/" in text else text

    def _shortened(self, match: re.Match[str]) -> str:
        """The last name of a path, or nothing of it if that would give the user's name away."""
        text = match[0].rstrip(".")  # A full stop belongs to the sentence.
        if text in _UNIVERSAL_PATHS:
            return match[0]
        path, full_stop = PurePosixPath(text), match[0].removeprefix(text)
        names_user = str(path.parent) in _HOMES or self._home.name in re.split(r"[\W_]", path.name)
        if names_user or path.name == self._home.name:
            return ELLIPSIS + full_stop
        return f"{ELLIPSIS}/{path.name}{full_stop}"
