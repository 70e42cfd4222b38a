"""A 6144 -> 2048 -> 6144 autoencoder that streams its rows from a memory-mapped file, in constant memory."""

import argparse
import mmap
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import tutti  # noqa: F401  (registers the device)

ROW = 6144
"""Features in a row, of one byte each."""


def autoencoder(hidden: int) -> nn.Module:
    return nn.Sequential(nn.Linear(ROW, hidden), nn.GELU(), nn.Linear(hidden, ROW))


def write_rows(path: Path, count: int) -> Path:
    """Waves, as a stand-in for real data."""
    frequency, phase = torch.rand(2, count, 1)
    waves = torch.sin(torch.linspace(0, 30, ROW) * frequency + 6 * phase)
    torch.from_file(str(path), shared=True, size=count * ROW, dtype=torch.uint8).copy_(128 + 127 * waves.flatten())
    return path


def batches(path: Path, batch: int) -> Iterator[Tensor]:
    """Blocks of consecutive rows, in a new order each epoch, without end."""
    block = batch * ROW
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as rows:
        while True:
            for index in torch.randperm(len(rows) // block).tolist():
                data = bytearray(rows[index * block : (index + 1) * block])
                # Pages that have been read would otherwise count as this process's until memory runs short.
                rows.madvise(mmap.MADV_DONTNEED)
                yield torch.frombuffer(data, dtype=torch.uint8).view(batch, ROW)


def resident_mib() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE >> 20


def train(device: str, steps: int, batch: int, hidden: int, data: Path | None) -> nn.Module:
    torch.manual_seed(0)
    model = autoencoder(hidden).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-4)
    with tempfile.TemporaryDirectory() as folder:
        stream = batches(data or write_rows(Path(folder, "rows"), 4 * batch), batch)
        for step in range(1, steps + 1):
            x = next(stream).to(device) / 128 - 1
            loss = F.mse_loss(model(x), x)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if step in (1, steps) or step % max(steps // 10, 10) == 0:
                print(f"step {step:4}  loss {loss.item():.6f}  {step * batch:9,} rows  {resident_mib()} MiB resident")
    return model


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", nargs="?", default="tutti", help="tutti (the default) or cpu")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--batch", type=int, default=256)
    parser.add_argument("--hidden", type=int, default=2048, help="fewer units make it quick")
    parser.add_argument("--data", type=Path, metavar="FILE", help=f"rows of {ROW} bytes, to use instead of waves")
    args = parser.parse_args()
    if args.data and not (args.data.is_file() and args.data.stat().st_size >= args.batch * ROW):
        parser.error(f"{args.data} is not a file with at least {args.batch} rows of {ROW} bytes")
    model = train(**vars(args))
