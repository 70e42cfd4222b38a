"""Runs the manual as a reader would. `manual.py` has the conventions."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from manual import BLOCK, PAGES, ROOT, blocks_of, shows, text_of

# What Slurm's two commands do on a cluster of one machine.
SLURM = 'scontrol() { echo 127.0.0.1; }; srun() { "$@"; }; SLURM_NNODES=1 SLURM_JOB_ID=1 SLURM_JOB_NODELIST=\n'


class Reader:
    def __init__(self, folder):
        self.folder = folder
        (folder / "bin").mkdir()
        (folder / "bin/tutti").write_text('#!/bin/sh\nexec python -m tutti "$@"\n')
        (folder / "bin/tutti").chmod(0o755)
        for name in ("examples", "build"):
            (folder / name).symlink_to(ROOT / name)
        path = os.pathsep.join([str(folder / "bin"), str(Path(sys.executable).parent), os.environ["PATH"]])
        self.variables = os.environ | {"PATH": path, "TUTTI_DEVICES": "2xcpu", "GLOO_SOCKET_IFNAME": "lo"}
        del self.variables["TUTTI_HOST_MEMORY"]

    def run(self, commands, **variables):
        """Runs them at once, and returns what they print."""
        options = {"cwd": self.folder, "env": self.variables | variables, "text": True, "stderr": subprocess.STDOUT}
        processes = [
            subprocess.Popen(["timeout", "600", *each], stdout=subprocess.PIPE, **options) for each in commands
        ]
        printed = "".join(process.communicate()[0] for process in processes)
        assert [process.returncode for process in processes] == [0] * len(commands), f"{commands}\n{printed}"
        return printed

    def run_block(self, block):
        variables = dict(word.split("=", 1) for word in block.how.split() if "=" in word)
        if block.language == "python":
            (self.folder / "block.py").write_text(block.code)
            return self.run([["python", "block.py"]], **variables)
        assert block.language == "sh", f"no test runs this block:\n{block.code}"
        with socket.create_server(("127.0.0.1", 0)) as free:
            code = block.code.replace("29500", str(free.getsockname()[1])).replace(" alpha", " 127.0.0.1")
        scripts = re.findall(r"^\w(?:.*\\\n)*.*", code, re.M) if block.how == "machines" else [SLURM + code]
        return self.run([["bash", "-ec", script] for script in scripts], **variables)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks_of(page)])
def test_a_pages_code_runs_and_prints_what_it_shows(page, tmp_path):
    reader, printed, blocks = Reader(tmp_path), "", blocks_of(page)
    assert 2 * len(blocks) == text_of(page).count("```")
    for index, block in enumerate(blocks):
        if block.how.startswith("save as "):
            name = block.how.removeprefix("save as ")
            (tmp_path / name).write_text(block.code)
            assert any(Path(name).stem in later.code for later in blocks[index + 1 :]), f"nothing uses {name}"
        elif block.how.startswith("quotes "):
            assert "".join(block.code.split()) in "".join(text_of(block.how.removeprefix("quotes ")).split())
        elif block.how == "packaging":
            assert page in text_of("tests/packaging/test_packaging.py")
        elif block.language == "text":
            assert shows(block.code, printed), f"The page shows:\n{block.code}\nbut this was printed:\n{printed}"
        else:
            printed = reader.run_block(block)


def anchors_of(path):
    headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_a_pages_links_and_make_targets_exist(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", BLOCK.sub("", text_of(page))):
        target = (ROOT / page).parent / name if name else ROOT / page
        assert target.exists(), name
        assert not anchor or anchor in anchors_of(target), f"{name}#{anchor}"
    targets = re.findall(r"^([a-z-]+):", text_of("Makefile"), re.M)
    assert set(re.findall(r"`make ([a-z-]+)", text_of(page))) <= set(targets)


def test_output_that_differs_in_more_than_numbers_is_noticed():
    printed = "loss 0.25\nStrategy: data\ntook 1.2 s\n"
    assert shows("loss 0.3\n...\ntook  870 ms\n", printed)
    assert not shows("Strategy: tensor\n", printed)
    assert not shows("Strategy: data\nloss 0.25\n", printed)
