"""Making users' and models' text safe to show."""

import re

# Control characters but tab and newline, and those that reorder text, by which code can be made to read as other code.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def without_controls(text: str) -> str:
    """The text with a replacement character for each one that a terminal or a browser would act on."""
    return _CONTROLS.sub("�", text.replace("\r\n", "\n"))
