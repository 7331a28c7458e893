"""Small repositories, as users have them."""

import textwrap


def write_files(root, files):
    """Write each text, without its indentation and its leading empty line, under its path. Return `root`."""
    for path, text in files.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_bytes(text if isinstance(text, bytes) else textwrap.dedent(text).lstrip("\n").encode())
    return root
