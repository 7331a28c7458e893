"""Parsing `package.module:function(arguments)`. The arguments are Python, but for the sizes that an array names."""

import ast
import re
from dataclasses import dataclass, field
from pathlib import Path

from maxagent.errors import InputError
from maxagent.kernels.imports.homes import Home
from maxagent.kernels.imports.search import ImportSearch, home_of
from maxagent.source_files import parse_source, read_source

EXAMPLE = "'ops.attention:attend(bf16[8, seq=4096, 128], causal=True)'"

_FUNCTION = re.compile(r"\s*(?P<where>[\w.]+|.+?\.py):(?P<function>[^\W\d][\w.]*)\s*(?P<call>\(.*)?", re.DOTALL)
_BRACKETS = re.compile(r"(?<=\w)\[[^\[\]]*\]")
_NAMED_SIZE = re.compile(r"\b([^\W\d]\w*)\s*=\s*(\d+)\b")


@dataclass(frozen=True)
class Argument:
    """One argument of a call. A positional one has no `keyword`."""

    keyword: str | None
    value: ast.expr


@dataclass(frozen=True)
class FunctionCall:
    """A function, and its `arguments` if any were written. `name` is its text without them."""

    name: str
    module: str
    function: str
    home: Home
    is_file: bool  # It was named by its file, which is `home.path`.
    arguments: list[Argument] | None = None
    sizes: dict[str, int] = field(default_factory=dict)


def names_function(text: str | Path) -> bool:
    """Whether what was given for a workload or a kernel is a function, and not a file or a built-in."""
    return _FUNCTION.fullmatch(str(text)) is not None


def function_in_folder(text: str, folder: Path) -> str:
    """The same function, if the path of its file counts from `folder`."""
    found = _FUNCTION.fullmatch(text)
    assert found is not None
    is_file = found["where"].endswith(".py")
    return f"{folder / found['where']}{text[found.end('where') :]}" if is_file else text


def parse_call(text: str | Path) -> FunctionCall:
    """Raises `InputError` for text that cannot be read, and for a module that is not there."""
    found = _FUNCTION.fullmatch(str(text))
    if found is None:
        raise InputError(f"{str(text)!r} names no function. Give its module or file and its name, as in {EXAMPLE}.")
    where, function = found["where"], found["function"]
    is_file = where.endswith(".py")
    home = home_of(Path(where), read_source(Path(where))) if is_file else Home(Path.cwd() / "workload.py")
    module = home.module if is_file else where
    if not all(part.isidentifier() for part in f"{module}.{function}".split(".")):
        raise InputError(f"Python cannot import {function} from {module}. Use only names that an import can have.")
    if not is_file and not ImportSearch([home]).can_import(top := module.partition(".")[0]):
        raise InputError(f"There is no module {top} here. Run from its repository, install it, or set PYTHONPATH.")
    sizes: dict[str, int] = {}
    arguments = _parse_arguments(found["call"], sizes) if found["call"] else None
    return FunctionCall(f"{where}:{function}", module, function, home, is_file, arguments, sizes)


def _parse_arguments(call: str, sizes: dict[str, int]) -> list[Argument]:
    """Parse `(arguments)`, and put into `sizes` each size that is named in an array's brackets."""

    def take_size(named: re.Match[str]) -> str:
        name, size = named[1], int(named[2])
        if sizes.setdefault(name, size) != size:
            raise InputError(f"The size {name} is both {sizes[name]} and {size}. Give it one value, or use two names.")
        return name

    python = _BRACKETS.sub(lambda brackets: _NAMED_SIZE.sub(take_size, brackets[0]), call.strip())
    try:
        statements = parse_source(f"function{python}").body
    except SyntaxError as error:
        raise InputError(f"Cannot read the arguments {call} ({error.msg}). Write them as in {EXAMPLE}.") from None
    match statements:
        case [ast.Expr(ast.Call(func=ast.Name(), args=positional, keywords=keywords))]:
            names = [keyword.arg for keyword in keywords]
            is_plain = all(names) and not any(isinstance(value, ast.Starred) for value in positional)
            if is_plain and len(set(names)) == len(names):
                named = [Argument(keyword.arg, keyword.value) for keyword in keywords]
                return [*(Argument(None, value) for value in positional), *named]
    raise InputError(f"Cannot read the arguments {call}. Write each once, and without `*`, as in {EXAMPLE}.")
