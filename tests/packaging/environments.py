"""Python environments outside the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from manual import ROOT


class Environment:
    """It has only its own programs on the path, and so no compiler."""

    def __init__(self, folder, python=sys.executable):
        subprocess.run([python, "-m", "venv", folder / "venv"], check=True)
        self.folder, self.bin = folder, folder / "venv/bin"
        (self.site,) = folder.glob("venv/lib/python*/site-packages")
        self.package = self.site / "tutti"
        self.variables = {
            name: value for name, value in os.environ.items() if not name.startswith(("TUTTI_", "PYTHON", "MYPY"))
        }
        self.variables["PATH"] = str(self.bin)

    def attempt(self, *command, **variables):
        options = {"cwd": self.folder, "env": self.variables | variables, "timeout": 3600}
        return subprocess.run([*map(str, command)], capture_output=True, text=True, check=False, **options)

    def run(self, *command, **variables):
        result = self.attempt(*command, **variables)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def shell(self, script, **variables):
        return self.run(shutil.which("bash"), "-ec", script, **variables)

    def borrow(self):
        """Gives it this interpreter's PyTorch and build tools, and the machine's programs."""
        self.run("pip", "uninstall", "--yes", "setuptools")  # PyTorch needs a newer one
        # A folder that a .pth file names is searched, but its own .pth files, such as the checkout's link, are not.
        (self.site / "borrowed.pth").write_text(sysconfig.get_path("purelib") + "\n")
        (self.site / "torch").symlink_to(Path(sysconfig.get_path("purelib")) / "torch")
        (self.site / "nvidia").symlink_to(Path(sysconfig.get_path("purelib")) / "nvidia")
        self.variables["PATH"] = os.pathsep.join([str(self.bin), str(Path(sys.executable).parent), os.environ["PATH"]])
        return self

    def link_wheel(self):
        (self.folder / "dist").mkdir()
        wheel = max(ROOT.glob("dist/torch_tutti-*.whl"), key=lambda path: path.stat().st_mtime)
        (self.folder / "dist" / wheel.name).symlink_to(wheel)
