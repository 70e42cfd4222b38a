"""Both example programs, run as a user runs them."""

import gzip
import io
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

# Not square, so that a swap of height and width shows, and large enough that the PNG needs several zlib blocks.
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
    return [float(loss) for loss in re.findall(r"loss (\S+)", result.stdout)], read_png(folder / "autoencoder.png")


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


@pytest.fixture(
    scope="module",
    params=[
        pytest.param([], id="drawn"),
        pytest.param(
            ["--data", FASHION_MNIST],
            id="fashion",
            marks=pytest.mark.skipif(not FASHION_MNIST.is_dir(), reason="needs Debian's dataset-fashion-mnist"),
        ),
    ],
)
def reference(request, tmp_path_factory):
    """A short training's arguments, and what the Python program makes of them on "cpu"."""
    arguments = [*request.param, "--steps", 100, "--batch", 33]
    return arguments, *train("python", tmp_path_factory.mktemp("reference"), "cpu", *arguments)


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


def gzip_with_name(data):
    stream = io.BytesIO()
    with gzip.GzipFile(PLAIN, "wb", fileobj=stream) as file:
        file.write(data)
    return stream.getvalue()


def gzip_with_fixed_codes(data):
    compressor = zlib.compressobj(wbits=31, strategy=zlib.Z_FIXED)
    return compressor.compress(data) + compressor.flush()


GOOD_FILES = {
    "plain": (PLAIN, IDX),
    "gzipped": (GZIPPED, gzip_with_name(IDX)),
    "unpacked by a browser": (GZIPPED, IDX),
    "dotted name": ("train-images.idx3-ubyte", IDX),
    "every kind of block, in padded members": (
        GZIPPED,
        gzip.compress(IDX[:5000], 0) + gzip_with_fixed_codes(IDX[5000:9000]) + gzip.compress(IDX[9000:]) + bytes(9),
    ),
}


@pytest.mark.one_in(2)
@each_program
@pytest.mark.parametrize(("name", "contents"), GOOD_FILES.values(), ids=GOOD_FILES)
def test_the_picture_shows_the_images_of_the_file(program, name, contents, tmp_path):
    (tmp_path / name).write_bytes(contents)
    _, picture = train(program, tmp_path, "cpu", "--data", tmp_path, "--steps", 1, "--batch", 2)
    originals, _ = tiles(picture, 30, 40)
    assert torch.equal(originals[:30], IMAGES[:30])


BAD_FILES = {
    "empty": (b"", "is truncated"),
    "cut short": (IDX[:-1], "is truncated: 71999 bytes for 60 images of 40x30"),
    "too long": (IDX + b"\n", "is too long"),
    "gzip cut short": (GZIP[: len(GZIP) // 2], "is truncated"),
    "gzip with a wrong checksum": (GZIP[:-8] + bytes(4) + GZIP[-4:], "is corrupt"),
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
