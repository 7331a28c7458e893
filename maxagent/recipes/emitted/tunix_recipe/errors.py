"""How the scripts end on bad input."""

import sys
from typing import NoReturn


def refuse(message: str) -> NoReturn:
    print(f"Error: {message}", file=sys.stderr)
    sys.exit(2)


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".")
