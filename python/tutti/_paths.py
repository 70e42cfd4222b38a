"""Paths as the extension takes them."""

import os

from ._errors import Error


def as_path(path: str | os.PathLike[str], function: str) -> bytes:
    if not isinstance(path, str | os.PathLike) or b"\0" in os.fsencode(path):
        raise Error(f"tutti: {function}() takes the path of a file to write, not {path!r}.")
    return os.fsencode(path)
