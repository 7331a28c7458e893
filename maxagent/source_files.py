"""Reading and comparing Python files as people save them."""

import ast
import codecs
import difflib
import functools
import hashlib
import importlib.util
import io
import os
import re
import tokenize
import warnings
from pathlib import Path

from maxagent.errors import InputError

MAX_SOURCE_BYTES = 2 * 2**20
# A declaration of an encoding on the first or second line. The group is all that comes before the encoding's name.
_CODING_LINE = re.compile(r"\A((?:[ \t\f]*(?:#.*)?\r?\n)??[ \t\f]*#.*?coding[:=][ \t]*)[-\w.]+")


def _read_bytes(path: Path, role: str) -> bytes:
    """A file's content. `role` is what an error calls the file, such as "workload"."""
    if not os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises on a name that is too long)
        problem = "is not a file" if os.path.lexists(path) else "does not exist"
        raise InputError(f"The {role} {path} {problem}. Check the path.")
    if path.stat().st_size > MAX_SOURCE_BYTES:
        raise InputError(f"The {role} {path} is over the limit of {MAX_SOURCE_BYTES >> 20} MiB. Split it up.")
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"The {role} {path} cannot be read: {error.strerror}. Check its permissions.") from None


def read_source(path: Path, role: str = "file") -> str:
    """The text of a Python file, with its declared encoding honoured and newlines made `\\n`."""
    try:
        return importlib.util.decode_source(_read_bytes(path, role))
    except (SyntaxError, UnicodeDecodeError, LookupError):
        raise InputError(f"The {role} {path} is not in an encoding that Python reads. Save it as UTF-8.") from None


def _declared_encoding(content: bytes) -> str:
    return tokenize.detect_encoding(io.BytesIO(content).readline)[0]


def encode_source(source: str) -> bytes:
    """A source in the encoding that it declares. Where that cannot hold it, the declaration is changed to UTF-8."""
    try:
        return source.encode(_declared_encoding(source.encode()))
    except (SyntaxError, UnicodeError, LookupError):
        return _CODING_LINE.sub(r"\1utf-8", source).encode()


def encode_like(original: bytes, source: str) -> bytes:
    """A source encoded as by `encode_source`, with the byte-order mark and the line ends of `original`."""
    mark = codecs.BOM_UTF8 if original.startswith(codecs.BOM_UTF8) else b""
    return mark + encode_source(source.replace("\n", "\r\n") if b"\r\n" in original else source)


def read_text(path: Path, role: str, most_characters: int) -> str:
    """The text of a file that only a model will read, so that a stray byte in a comment does no harm."""
    content = _read_bytes(path, role)
    encoding = "utf-16" if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    text = content.decode(encoding, errors="replace").replace("\r\n", "\n")
    if not text.strip() or "\0" in text:
        raise InputError(f"The {role} {path} is empty, or is not text. Check the path.")
    if len(text) > most_characters:
        raise InputError(f"The {role} {path} is over the limit of {most_characters:,} characters. Cut it down.")
    return text


def parse_source(source: str) -> ast.Module:
    """Parse without the warnings that old code earns. Every way of failing is a `SyntaxError`."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(source)
    except (ValueError, RecursionError, MemoryError) as error:
        raise SyntaxError(str(error) or "the code is nested too deeply") from None


@functools.lru_cache(maxsize=256)  # A search asks several times for each candidate, and then the store does.
def fingerprint(source: str) -> bytes:
    """A digest that is the same for files that differ only in comments, docstrings, layout or quoting.

    It is stored, so it does not use `ast.dump`, whose text changes with the version of Python.
    """
    try:
        text = ascii(_flattened(parse_source(source)))
    except (SyntaxError, ValueError):  # An integer may be too long to print.
        text = ascii(source.split())
    return hashlib.blake2b(text.encode(), digest_size=12).digest()


def _flattened(tree: ast.AST) -> list[object]:
    """A tree's nodes and values, breadth first. Empty fields are left out, since new versions of Python add some."""
    words: list[object] = []
    pending: list[object] = [tree]
    for item in pending:
        if isinstance(item, ast.Constant):
            words.append([item.value])
        elif isinstance(item, ast.AST):
            fields = {name: value for name, value in ast.iter_fields(item) if value}
            words.append((type(item).__name__, *fields))
            pending += fields.values()
        elif isinstance(item, list):
            kept = [part for part in item if not _is_bare_constant(part)]
            words.append(len(kept))
            pending += kept
        else:
            words.append(item)
    return words


def _is_bare_constant(node: object) -> bool:
    """Whether it is a statement without any effect, as a docstring is."""
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def variables_in(tree: ast.AST) -> set[str]:
    """The plain names that some code reads or assigns."""
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}


def bound_name(alias: ast.alias) -> str:
    """The name that an import gives to what it imports."""
    return alias.asname or alias.name.partition(".")[0]


def describe_syntax_error(error: SyntaxError) -> str:
    return f"syntax error on line {error.lineno}: {error.msg}" if error.lineno else f"syntax error: {error.msg}"


def unified_diff(old: str, new: str, old_name: str, new_name: str) -> str:
    """A diff as exact as `patch` needs it: only `\\n` ends a line, and a last line without one is marked."""
    before, after = (re.findall(r".*\n|.+", text) for text in (old, new))
    lines = difflib.unified_diff(before, after, old_name, new_name)
    return "".join(line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n" for line in lines)
