"""The code blocks of the README and the manual.

A block is run, in a folder that its page's earlier blocks have used. A `text` block shows lines of what the last one
printed, in which numbers may differ. A comment on the line before a block, `<!-- test: ... -->`, changes that:

| save as NAME     | It is written to that file, which a later block uses.                                     |
| with NAME=VALUE  | It is run with these variables.                                                           |
| machines         | Each of its commands is a machine. They run at once, and the host `alpha` is this one.    |
| quotes PATH      | It is a passage of that file, which other tests build and run.                            |
| packaging        | It needs an installation, so `make test-packaging` runs it.                               |
"""

import re
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PAGES = [str(path.relative_to(ROOT)) for path in [ROOT / "README.md", *sorted(ROOT.glob("[de]*/*.md"))]]
BLOCK = re.compile(r"^(?:<!-- test: (.*?) -->\n)?```(\w*)\n((?s:.*?))^```$", re.M)
NUMBER = re.compile(r"-?\d[\d.,]*(e-?\d+)?( ?([mu]?s|[KMG]iB|bytes)\b)?")


class Block(NamedTuple):
    how: str
    language: str
    code: str


def text_of(page):
    return (ROOT / page).read_text(encoding="utf-8")


def blocks_of(page):
    return [Block(*found) for found in BLOCK.findall(text_of(page))]


def shows(shown, printed):
    """Whether the lines that are shown were printed in that order, but for their numbers and spaces."""

    def outlines(text):
        lines = ("".join(NUMBER.sub("0", line).split()) for line in text.splitlines())
        return [line for line in lines if line not in ("", "...")]

    remaining = iter(outlines(printed))
    return all(line in remaining for line in outlines(shown))
