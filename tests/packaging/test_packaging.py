"""tutti as a user gets it: from a wheel and from a git URL, used from Python and from CMake outside the checkout.

Both build what is committed. The environments borrow this interpreter's PyTorch and build tools rather than fetch them.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PIP = ["python", "-m", "pip", "--disable-pip-version-check"]
OFFLINE = ["--no-build-isolation", "--no-deps", "--no-index", "--no-cache-dir"]


class Environment:
    def __init__(self, folder):
        venv.create(folder / "venv", symlinks=True)
        self.folder, self.bin = folder, folder / "venv/bin"
        site = Path(sysconfig.get_path("purelib", vars={"base": folder / "venv"}))
        # A folder that a .pth file names is searched, but its own .pth files, such as the checkout's link, are not.
        (site / "borrowed.pth").write_text(sysconfig.get_path("purelib") + "\n")
        self.package = site / "tutti"
        self.variables = {
            name: value for name, value in os.environ.items() if not name.startswith(("TUTTI_", "PYTHON", "MYPY"))
        }
        self.variables["PATH"] = os.pathsep.join([str(self.bin), str(Path(sys.executable).parent), os.environ["PATH"]])

    def run(self, *command, **variables):
        result = subprocess.run(
            [*map(str, command)],
            cwd=self.folder,
            env=self.variables | variables,
            capture_output=True,
            text=True,
            timeout=3600,
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def build(self, *arguments):
        """pip clones into a new folder each time. With paths relative to that, ccache serves the second build."""
        launcher = self.folder / "launcher"
        launcher.write_text('#!/bin/sh\nCCACHE_BASEDIR="${PWD%/*}" CCACHE_NOHASHDIR=1 exec ccache "$@"\n')
        launcher.chmod(0o755)
        cached = [f"-Ccmake.define.CMAKE_CXX_COMPILER_LAUNCHER={launcher}"] if shutil.which("ccache") else []
        self.run(*PIP, *arguments, *OFFLINE, "-Cbuild-dir=build", *cached, f"git+{ROOT.as_uri()}")


@pytest.fixture(scope="module", params=["wheel", "git"])
def installed(request, tmp_path_factory):
    environment = Environment(tmp_path_factory.mktemp(request.param))
    if request.param == "wheel":
        environment.build("wheel", "--wheel-dir", "dist")
        environment.run(*PIP, "install", *OFFLINE, *environment.folder.glob("dist/torch_tutti-*.whl"))
    else:
        environment.build("install")
    assert environment.run("python", "-c", "import tutti; print(*tutti.__path__)").strip() == str(environment.package)
    return environment


def losses(output):
    return [float(loss) for loss in re.findall(r"loss (\S+)", output)]


@pytest.mark.parametrize("kind", ["cpu", "sim"])
def test_an_example_has_the_losses_of_the_cpu(installed, kind):
    example = shutil.copy(ROOT / "examples/encoder_decoder.py", installed.folder)
    expected = losses(installed.run("python", example, "cpu", "--steps", 5))
    command = [installed.bin / "tutti", "run", "--report", f"{kind}.html", example, "--steps", 5]
    assert len(expected) == 2
    assert losses(installed.run(*command, TUTTI_DEVICES=f"2x{kind}")) == pytest.approx(expected, rel=1e-3)
    assert f"on {kind}:1" in (installed.folder / f"{kind}.html").read_text(encoding="utf-8")


def test_the_doctor_finds_nothing_wrong(installed):
    findings = json.loads(installed.run(installed.bin / "tutti", "doctor", "--json", TUTTI_DEVICES="2xsim"))
    assert [device["name"] for device in findings["devices"]] == ["sim:0", "sim:1"]


def test_the_package_is_typed(installed):
    assert (installed.package / "py.typed").is_file()
    assert (installed.package / "_C.pyi").is_file()
    program = "import tutti; reveal_type(tutti.stats()['graphs_run'])"
    assert re.search(r'Revealed type is "(builtins\.)?int"', installed.run("python", "-m", "mypy", "-c", program))


def test_a_cmake_project_needs_no_python_to_run(installed):
    shutil.copytree(Path(__file__).parent / "consumer", installed.folder / "consumer")
    installed.run("cmake", "-S", "consumer", "-B", "consumer/build", f"-DCMAKE_PREFIX_PATH={installed.package}")
    installed.run("cmake", "--build", "consumer/build")
    program = installed.folder / "consumer/build/train"
    libraries = installed.run("ldd", program)
    assert str(installed.package / "libtutti.so") in libraries
    assert not re.search(r"libpython|libtorch_python", libraries)
    for kind in ("cpu", "sim"):
        first, _, last = losses(installed.run("env", "-i", f"TUTTI_DEVICES=2x{kind}", program))
        assert last < first / 2
        page = (installed.folder / "report.html").read_text(encoding="utf-8")
        assert f"<code>decoder</code></td><td>{kind}:1" in page
