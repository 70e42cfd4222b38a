"""The autoencoder in both languages and GPT-2, run as a user runs them."""

import gzip
import os
import re
import struct
import subprocess
import sys
import zlib
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.own_pool

ROOT = Path(__file__).parents[2]
PROGRAMS = {"python": [sys.executable, ROOT / "examples/autoencoder.py"], "cpp": [ROOT / "build/examples/autoencoder"]}
FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")
PLAIN, GZIPPED = "train-images-idx3-ubyte", "train-images-idx3-ubyte.gz"

# Not square, so that a swap of height and width shows.
IMAGES = torch.randint(8, (60, 30, 40), generator=torch.Generator().manual_seed(0), dtype=torch.uint8) * 36
IMAGES[:, :10] = 0
IDX = struct.pack(">IIII", 0x803, *IMAGES.shape) + bytes(IMAGES.flatten().tolist())
GZIP = gzip.compress(IDX)

each_program = pytest.mark.parametrize("program", PROGRAMS)


def run(program, folder, *arguments):
    command = [*PROGRAMS[program], *map(str, arguments)]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300)


def train(program, folder, *arguments):
    """The losses that it printed, of which the last is the held-out one, and the picture that it wrote."""
    result = run(program, folder, *arguments)
    assert result.returncode == 0, result.stderr
    picture = read_png(folder / "autoencoder.png") if program == "python" else read_pgm(folder / "autoencoder.pgm")
    return [float(loss) for loss in re.findall(r"loss (\S+)", result.stdout)], picture


def read_pgm(path):
    width, height, pixels = re.fullmatch(rb"P5 (\d+) (\d+) 255\n(.*)", path.read_bytes(), re.S).groups()
    return torch.frombuffer(bytearray(pixels), dtype=torch.uint8).view(int(height), int(width))


def read_png(path):
    data = path.read_bytes()
    assert data.startswith(b"\x89PNG\r\n\x1a\n")
    chunks, start = {}, 8
    while start < len(data):
        end = start + 8 + int.from_bytes(data[start : start + 4], "big")
        assert data[end : end + 4] == zlib.crc32(data[start + 4 : end]).to_bytes(4, "big")
        chunks[data[start + 4 : start + 8]] = data[start + 8 : end]
        start = end + 4
    assert list(chunks) == [b"IHDR", b"IDAT", b"IEND"]
    width, height = struct.unpack(">II", chunks[b"IHDR"][:8])
    rows = torch.frombuffer(bytearray(zlib.decompress(chunks[b"IDAT"])), dtype=torch.uint8)
    return rows.view(height, 1 + width)[:, 1:]


def tiles(picture, height, width):
    """The originals and the reconstructions in a picture."""
    framed = picture.unflatten(1, (4, 2 * width + 4)).unflatten(0, (-1, height + 4)).transpose(1, 2).flatten(0, 1)
    return framed[:, 2:-2, 2:-2].chunk(2, 2)


@pytest.fixture(scope="module", params=["drawn", "fashion"])
def reference(request, tmp_path_factory):
    """A short training's arguments, and what the Python program makes of them on "cpu"."""
    folder, arguments = tmp_path_factory.mktemp("reference"), ["--steps", 100, "--batch", 33]
    if request.param == "fashion":
        if not FASHION_MNIST.is_dir():
            pytest.skip("needs Debian's dataset-fashion-mnist")
        (folder / PLAIN).write_bytes(gzip.decompress((FASHION_MNIST / GZIPPED).read_bytes()))
        arguments += ["--data", folder]
    return arguments, *train("python", folder, "cpu", *arguments)


def test_reconstructions_resemble_their_originals(reference):
    _, losses, picture = reference
    originals, rebuilt = tiles(picture / 255, 28, 28)
    assert losses[-1] < losses[0] / 4
    assert (rebuilt - originals).square().mean() < 0.6 * (rebuilt.roll(1, 0) - originals).square().mean()


@pytest.mark.parametrize(("program", "device"), [("cpp", "cpu"), ("python", "tutti"), ("cpp", "tutti")])
def test_reaches_the_loss_of_python_on_cpu(program, device, reference, tmp_path, monkeypatch):
    monkeypatch.setenv("TUTTI_DEVICES", "2xcpu")
    arguments, expected_losses, expected_picture = reference
    losses, picture = train(program, tmp_path, device, *arguments)
    # Training amplifies float32's rounding, so only the first loss is held to it.
    assert losses[0] == pytest.approx(expected_losses[0], rel=1e-4)
    assert losses == pytest.approx(expected_losses, rel=3e-2)
    assert (picture.float() - expected_picture).abs().mean() < 4


GOOD_FILES = {
    "plain": (PLAIN, IDX),
    "unpacked by a browser": (GZIPPED, IDX),
    "dotted name": ("train-images.idx3-ubyte", IDX),
}


@pytest.mark.one_in(2)
@each_program
@pytest.mark.parametrize(("name", "contents"), GOOD_FILES.values(), ids=GOOD_FILES)
def test_the_picture_shows_the_images_of_the_file(program, name, contents, tmp_path):
    (tmp_path / name).write_bytes(contents)
    _, picture = train(program, tmp_path, "cpu", "--data", tmp_path, "--steps", 1, "--batch", 2)
    originals, _ = tiles(picture, 30, 40)
    assert torch.equal(originals[:30], IMAGES[:30])


def test_python_unpacks_a_gzipped_file_and_cpp_says_to(tmp_path):
    (tmp_path / GZIPPED).write_bytes(GZIP)
    _, picture = train("python", tmp_path, "cpu", "--data", tmp_path, "--steps", 1, "--batch", 2)
    assert torch.equal(tiles(picture, 30, 40)[0][:30], IMAGES[:30])
    assert "Unpack it with gunzip" in run("cpp", tmp_path, "cpu", "--data", tmp_path).stderr


@pytest.mark.parametrize(
    ("contents", "complaint"),
    [(GZIP[: len(GZIP) // 2], "is truncated"), (GZIP[:-8] + bytes(4) + GZIP[-4:], "is corrupt")],
    ids=["cut short", "wrong checksum"],
)
def test_python_names_the_fault_of_a_gzipped_file(contents, complaint, tmp_path):
    (tmp_path / GZIPPED).write_bytes(contents)
    assert run("python", tmp_path, "cpu", "--data", tmp_path).stderr.startswith(
        f"error: {tmp_path / GZIPPED} {complaint}"
    )


BAD_FILES = {
    "empty": (b"", "is truncated"),
    "cut short": (IDX[:-1], "is truncated: 71999 bytes for 60 images of 40x30"),
    "too long": (IDX + b"\n", "is too long"),
    "labels": (struct.pack(">II", 0x801, 20) + bytes(20), "is not an MNIST image file"),
    "no images": (struct.pack(">IIII", 0x803, 0, 28, 28), "is too small to train on"),
    "sizes that overflow": (struct.pack(">IIII", 0x803, 4, 2**31, 2**31), "is truncated"),
}


@pytest.mark.one_in(2)
@each_program
@pytest.mark.parametrize(("contents", "complaint"), BAD_FILES.values(), ids=BAD_FILES)
def test_a_bad_file_is_named_with_its_fault(program, contents, complaint, tmp_path):
    (tmp_path / GZIPPED).write_bytes(contents)
    result = run(program, tmp_path, "cpu", "--data", tmp_path)
    assert result.returncode == 1
    assert result.stderr.startswith(f"error: {tmp_path / GZIPPED} {complaint}")


@each_program
@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("cpu --data nowhere", f"found no {PLAIN} or {GZIPPED} in nowhere"),
        ("cpu --steps 0", "--steps takes a whole number above 0"),
        ("cpu --output nowhere/a.png", "cannot write nowhere/a.png"),
        ("abacus", "abacus"),
    ],
)
def test_a_bad_argument_is_refused_before_training(program, arguments, complaint, tmp_path):
    result = run(program, tmp_path, *arguments.split())
    assert result.returncode > 0
    assert result.stdout == ""
    assert re.search(f"error: .*{re.escape(complaint)}", result.stderr)


def test_a_cuda_script_for_gpt2_gives_the_cpus_losses():
    def losses(*launcher, device):
        options = f"--small --dropout 0 --lr 1e-2 --steps 12 --device {device}".split()
        command = [sys.executable, *launcher, ROOT / "examples/gpt2_for_cuda.py", *options]
        variables = os.environ | {"TUTTI_DEVICES": "4xsim", "TUTTI_STRATEGY": "data"}
        result = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=300)
        assert (result.returncode, result.stderr) == (0, "")
        return [float(loss) for loss in re.findall(r"loss (\S+)", result.stdout)]

    expected = losses(device="cpu")
    assert expected[-1] < 0.9 * expected[0]
    # Two steps of bfloat16's rounding.
    assert losses("-m", "tutti", "run", device="cuda") == pytest.approx(expected, rel=8e-3)
