"""Runs clang-tidy, in parallel, on the files that the build compiles and that have changed since they last passed."""

import argparse
import hashlib
import json
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path

from check_includes import closure, includes

CLANG_TIDY = Path(sys.executable).with_name("clang-tidy")


def sources_of(file: Path) -> list[Path]:
    """The files that a unity build has joined. Checking them one by one also shows a missing include."""
    if file.parent.name != "Unity":
        return [file.resolve()]
    return [Path(name).resolve() for _, name in includes(file)]


def compile_commands(root: Path, build: Path, joined: bool) -> dict[Path, list[str]]:
    """One command for each of the project's files. Of a kernel's several, the last has the most code enabled."""
    entries = json.loads((build / "compile_commands.json").read_text())
    commands = {}
    for entry in entries:
        file, command = Path(entry["file"]), shlex.split(entry["command"])
        own = [each for each in sources_of(file) if each.is_relative_to(root) and not each.is_relative_to(build)]
        commands |= dict.fromkeys([file] if joined and own else own, command[: command.index("-o")])
    return commands


def lend_openmp_header(compiler: str, folder: Path) -> None:
    """clang-tidy's wheel has no omp.h, and the rest of the compiler's own headers would clash with those it has."""
    header = Path(subprocess.check_output([compiler, "-print-file-name=include/omp.h"], text=True).strip())
    if header.is_file():
        (folder / "omp.h").write_bytes(header.read_bytes())


def fingerprint(file: Path, flags: list[str], root: Path) -> str:
    """Of everything that the verdict on a file depends on."""
    digest = hashlib.sha256(repr([flags, metadata.version("clang-tidy"), metadata.version("torch")]).encode())
    settings = [folder / ".clang-tidy" for folder in file.parents if (folder / ".clang-tidy").exists()]
    for path in settings + sorted(closure(file, root)):
        digest.update(bytes(path) + path.read_bytes())
    return digest.hexdigest()


def check(file: Path, command: list[str], root: Path, cache: Path) -> bool:
    # The compiler reports its own warnings in the build, and Clang refuses the switches of GCC's optimiser.
    flags = [flag for flag in command[1:] if not flag.startswith(("-W", "-fno-ipa-"))]
    flags += ["-w", "-idirafter", str(cache)]
    passed = cache / fingerprint(file, flags, root)
    if passed.exists():
        return True
    result = subprocess.run([CLANG_TIDY, "--quiet", file, "--", *flags], capture_output=True, text=True)
    if result.returncode == 0:
        passed.touch()
    findings = result.stdout + result.stderr if result.returncode else ""
    print(f"clang-tidy {file.relative_to(root)}\n{findings}", end="", flush=True)
    return result.returncode == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="*", type=Path, help="only these files or folders")
    parser.add_argument("--build", type=Path, default=Path("build"), help="the folder with compile_commands.json")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument(
        "--joined", action="store_true", help="check each file of a unity build as a whole: far quicker"
    )
    args = parser.parse_args()

    root, build = Path.cwd(), args.build.resolve()
    commands = compile_commands(root, build, args.joined)
    files = [file for file in commands if any(file.is_relative_to(path.resolve()) for path in args.paths or [root])]
    if not files:
        sys.exit("The build compiles no such file.")
    cache = build / "tidy"
    cache.mkdir(exist_ok=True)
    lend_openmp_header(commands[files[0]][0], cache)

    with ThreadPoolExecutor(args.jobs) as pool:
        verdicts = list(pool.map(lambda file: check(file, commands[file], root, cache), files))
    if not all(verdicts):
        sys.exit(f"clang-tidy objects to {verdicts.count(False)} of {len(files)} files.")


if __name__ == "__main__":
    main()
