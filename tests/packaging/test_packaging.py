"""tutti as a user gets it: from the wheel in dist/, and from a git URL, which builds what is committed.

The commands and the C++ project are those of the manual.
"""

import json
import re
import shutil

import pytest
from environments import Environment

from build_wheel import fetch_torch, find_pythons, supported_versions
from manual import ROOT, blocks_of, shows

VERSIONS = supported_versions()
PYTHONS = find_pythons()


def packaging_blocks(page):
    return [block.code for block in blocks_of(page) if block.how == "packaging"]


(FROM_CHECKOUT,) = packaging_blocks("README.md")
(FROM_WHEEL,) = packaging_blocks("docs/install.md")
PROGRAM, PROJECT, BUILD_AND_RUN, ITS_OUTPUT = packaging_blocks("docs/cpp.md")


def losses(output):
    return [float(loss) for loss in re.findall(r"loss (\S+)", output)]


def assert_trains(environment, kind, **variables):
    example = shutil.copy(ROOT / "examples/encoder_decoder.py", environment.folder)
    expected = losses(environment.run("python", example, "cpu", "--steps", 5, **variables))
    command = ["tutti", "run", "--report", "report.html", example, "--steps", 5]
    assert len(expected) == 2
    assert losses(environment.run(*command, TUTTI_DEVICES=f"2x{kind}", **variables)) == pytest.approx(
        expected, rel=1e-3
    )
    assert f"on {kind}:1" in (environment.folder / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("tag", sorted(PYTHONS)[-2:])
@pytest.mark.parametrize("version", [VERSIONS[0], VERSIONS[-1]])
def test_the_wheel_trains_in_a_new_environment_without_a_compiler(version, tag, tmp_path):
    environment = Environment(tmp_path, PYTHONS[tag])
    try:
        environment.run("pip", "install", "--no-compile", f"torch=={version}.*", "numpy")
        environment.link_wheel()
        print(
            f"{tag}, PyTorch {version}: installed in",
            environment.shell(f"TIMEFORMAT=%Rs; exec 2>&1; time {FROM_WHEEL}")[-8:],
        )
        assert_trains(environment, "cpu")
    finally:
        shutil.rmtree(tmp_path / "venv")


@pytest.fixture(scope="module")
def from_wheel(tmp_path_factory):
    environment = Environment(tmp_path_factory.mktemp("wheel")).borrow()
    environment.link_wheel()
    environment.shell(FROM_WHEEL)
    return environment


@pytest.fixture(scope="module")
def from_git(tmp_path_factory):
    environment = Environment(tmp_path_factory.mktemp("git")).borrow()
    environment.shell(FROM_CHECKOUT.replace(" .\n", f" git+{ROOT.as_uri()}\n"))
    return environment


@pytest.fixture(params=["from_wheel", "from_git"])
def installed(request):
    environment = request.getfixturevalue(request.param)
    assert environment.run("python", "-c", "import tutti; print(tutti.__path__[0])").strip() == str(environment.package)
    return environment


@pytest.mark.parametrize("version", VERSIONS)
def test_each_version_of_pytorch_gets_its_own_libraries(from_wheel, version):
    assert_trains(from_wheel, "sim", PYTHONPATH=fetch_torch(version))
    program = "import ctypes, tutti; print(ctypes.CDLL(tutti.__path__[-1] + '/libtutti_cuda.so')._name)"
    assert f"_torch_{version.replace('.', '_')}/" in from_wheel.run(
        "python", "-c", program, PYTHONPATH=fetch_torch(version)
    )


@pytest.mark.parametrize(
    "version", ["2.10.0", "3.0.0", f"{VERSIONS[-1]}.0.dev20260101", f"{VERSIONS[-1]}.0a0+git1234567"]
)
def test_any_other_version_is_told_how_to_build(installed, version):
    result = installed.attempt("python", "-c", f"import torch; torch.__version__ = '{version}'; import tutti")
    assert re.search(rf"ImportError: .*{re.escape(version)} is installed\. Build .* pip install", result.stderr)


def test_a_pytorch_with_another_interface_gives_no_undefined_symbol(from_wheel):
    program = f"import torch; torch.__version__ = '{VERSIONS[0]}.0'; import tutti"
    errors = from_wheel.attempt("python", "-c", program).stderr
    assert "another C++ interface" in errors and "undefined symbol" not in errors


def test_only_the_library_for_cuda_graphs_needs_a_cuda_build(from_wheel):
    for library in from_wheel.package.glob("_torch_*/*.so"):
        dynamic = from_wheel.run("readelf", "--dynamic", library).replace(str(library), "")
        assert ("cuda" in dynamic) == (library.name == "libtutti_cuda.so")
        assert "libcudart" not in dynamic and str(ROOT) not in dynamic


@pytest.mark.parametrize("kind", ["cpu", "sim"])
def test_an_example_has_the_losses_of_the_cpu(installed, kind):
    assert_trains(installed, kind)


def test_the_doctor_finds_nothing_wrong(installed):
    findings = json.loads(installed.run("tutti", "doctor", "--json", TUTTI_DEVICES="2xsim"))
    assert [device["name"] for device in findings["devices"]] == ["sim:0", "sim:1"]


def test_the_package_is_typed(installed):
    assert (installed.package / "py.typed").is_file()
    assert (installed.package / "_C.pyi").is_file()
    program = "import tutti; reveal_type(tutti.stats()['graphs_run'])"
    assert re.search(r'Revealed type is "(builtins\.)?int"', installed.run("python", "-m", "mypy", "-c", program))


def test_a_cmake_project_needs_no_python_to_run(installed):
    (installed.folder / "train.cpp").write_text(PROGRAM)
    (installed.folder / "CMakeLists.txt").write_text(PROJECT)
    assert shows(ITS_OUTPUT, installed.shell(BUILD_AND_RUN, TUTTI_DEVICES="2xcpu"))
    program = installed.folder / "build/train"
    libraries = installed.run("ldd", program)
    assert re.search(rf"{re.escape(str(installed.package))}/.*libtutti\.so", libraries)
    assert not re.search(r"libpython|libtorch_python", libraries)
    for kind in ("cpu", "sim"):
        first, _, last = losses(installed.run("env", "-i", f"TUTTI_DEVICES=2x{kind}", program))
        assert last < first / 2
        page = (installed.folder / "report.html").read_text(encoding="utf-8")
        assert f"<code>decoder</code></td><td>{kind}:1" in page
