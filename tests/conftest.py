"""For every test and its processes: fixed speeds, no offloading or progress lines, and a cache of its own."""

import os
import shutil
import tempfile
from pathlib import Path


def pytest_configure(config):
    # Downloaded models stay where they were.
    os.environ.setdefault(
        "HF_HOME", str(Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "huggingface").expanduser())
    )
    cache = tempfile.mkdtemp(prefix="tutti-tests-")
    config.add_cleanup(lambda: shutil.rmtree(cache, ignore_errors=True))
    os.environ.update(XDG_CACHE_HOME=cache, TUTTI_ASSUME="cpu", TUTTI_HOST_MEMORY="0", TUTTI_PROGRESS="off")
