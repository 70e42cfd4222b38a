"""Trains an autoencoder, and writes a PNG of held-out images beside their reconstructions.

This is an ordinary single-device script. On "tutti" it uses the whole machine, and gets the losses of "cpu".
"""

import argparse
import gzip
import struct
import sys
import time
import zlib
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

MNIST_NAMES = [f"train-images{dash}idx3-ubyte{gz}" for dash in "-." for gz in ("", ".gz")]
REPORT_EVERY = 100


def train(images: Tensor, device: torch.device, steps: int, batch: int) -> nn.Module:
    pixels = images[0].numel()
    encoder = nn.Sequential(nn.Flatten(), nn.Linear(pixels, 512), nn.ReLU(), nn.Linear(512, 32))
    decoder = nn.Sequential(nn.Linear(32, 512), nn.ReLU(), nn.Linear(512, pixels), nn.Sigmoid())
    model = nn.Sequential(encoder, decoder).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)

    start = time.perf_counter()
    for step in range(1, steps + 1):
        x = images[torch.randint(len(images), (batch,))].to(device)
        loss = F.mse_loss(model(x), x.flatten(1))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step in (1, steps) or step % REPORT_EVERY == 0:
            print(f"step {step:5}/{steps}  loss {loss.item():.6f}  {time.perf_counter() - start:6.1f} s", flush=True)
    return model


def draw_images(count: int = 4096, side: int = 28) -> Tensor:
    """Elliptical rings, each with its own place, size and filling."""
    x, y, width, height, filling = torch.rand(5, count, 1, 1)
    axis = torch.linspace(-1, 1, side)
    across = (axis - 0.6 * (x - 0.5)) / (0.25 + 0.4 * width)
    down = (axis.unsqueeze(1) - 0.6 * (y - 0.5)) / (0.25 + 0.4 * height)
    distance = torch.hypot(across, down) - 1
    return torch.maximum(torch.exp(-20 * distance.square()), 0.7 * filling * (distance < 0))


def read_images(folder: Path) -> Tensor:
    """The training images of an MNIST-format data set, gzipped or not, from 0 to 1."""
    path = next((folder / name for name in MNIST_NAMES if (folder / name).is_file()), None)
    if path is None:
        raise ValueError(f"found no {MNIST_NAMES[0]} or {MNIST_NAMES[1]} in {folder}")
    data = path.read_bytes()
    if data.startswith(b"\x1f\x8b"):
        try:
            data = gzip.decompress(data)
        except EOFError:
            raise ValueError(f"{path} is truncated: its gzip stream ends early") from None
        except (gzip.BadGzipFile, zlib.error) as error:
            raise ValueError(f"{path} is corrupt: {error}") from None

    if not b"\0\0\x08\x03".startswith(data[:4]):
        raise ValueError(f"{path} is not an MNIST image file: those begin with the bytes 00 00 08 03")
    if len(data) < 16:
        raise ValueError(f"{path} is truncated: it ends inside its header")
    count, height, width = struct.unpack(">III", data[4:16])
    if count < 2 or height == 0 or width == 0:
        raise ValueError(f"{path} is too small to train on: {count} images of {width}x{height}")
    pixels = bytearray(data[16:])
    if len(pixels) != count * height * width:
        fault = "truncated" if len(pixels) < count * height * width else "too long"
        raise ValueError(f"{path} is {fault}: {len(pixels)} bytes for {count} images of {width}x{height}")
    return torch.frombuffer(pixels, dtype=torch.uint8).view(count, height, width) / 255


def side_by_side(left: Tensor, right: Tensor) -> Tensor:
    """One picture of up to 32 pairs of images, four pairs to a row."""
    pairs = F.pad(torch.cat([left[:32], right[:32]], 2), (2, 2, 2, 2), value=0.5)
    pairs = F.pad(pairs, (0, 0, 0, 0, 0, -len(pairs) % 4), value=0.5)
    return pairs.unflatten(0, (-1, 4)).transpose(1, 2).flatten(2).flatten(0, 1)


def write_png(path: Path, picture: Tensor) -> None:
    def chunk(kind: bytes, body: bytes) -> bytes:
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    header = struct.pack(">IIBBBBB", picture.size(1), picture.size(0), 8, 0, 0, 0, 0)  # 8 bits of grey
    rows = b"".join(bytes([0, *row]) for row in (picture * 255).round().byte().tolist())
    chunks = chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + chunks)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", nargs="?", default="tutti", help="tutti (the default), cpu, ...")
    parser.add_argument("--data", type=Path, metavar="DIR", help="MNIST-format files to use instead of drawn rings")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--batch", type=int, default=256)
    parser.add_argument("--output", type=Path, metavar="PNG", default=Path("autoencoder.png"))
    args = parser.parse_args()
    for name in ("steps", "batch"):
        if getattr(args, name) < 1:
            parser.error(f"--{name} takes a whole number above 0")
    if not args.output.parent.is_dir():
        parser.error(f"cannot write {args.output}: there is no such folder")
    return args


def main() -> None:
    args = parse_arguments()
    if args.device.startswith("tutti"):
        import tutti  # noqa: F401  (registers the device)
    device = torch.device(args.device)

    torch.manual_seed(0)
    images = read_images(args.data) if args.data else draw_images()
    held_out = min(1024, len(images) // 2)
    print(f"training on {len(images) - held_out} images, on {args.device}", flush=True)
    model = train(images[held_out:], device, args.steps, args.batch)

    with torch.no_grad():
        originals = images[:held_out]
        rebuilt = model(originals.to(device)).cpu().view_as(originals)
    print(f"held-out loss {F.mse_loss(rebuilt, originals).item():.6f}")
    write_png(args.output, side_by_side(originals, rebuilt))
    print(f"wrote {args.output}")


if __name__ == "__main__":
    try:
        main()
    except (OSError, RuntimeError, ValueError) as error:
        sys.exit(f"error: {error}")
