"""`DataParallel` inside `DataParallel`."""

import sys
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
from streaming import autoencoder, batches, write_rows
from torch import nn

torch.manual_seed(0)
model = autoencoder(int(sys.argv[2]))
model[0], model[2] = nn.DataParallel(model[0]), nn.DataParallel(model[2])
model = nn.DataParallel(model, device_ids=[0, 1, 2, 3]).to(torch.device("cuda:0"))
optimizer = torch.optim.Adam(model.parameters(), lr=1e-4)
with tempfile.TemporaryDirectory() as folder:
    stream = batches(write_rows(Path(folder, "rows"), 1024), 256)
    for _ in range(int(sys.argv[1])):
        x = next(stream).cuda(non_blocking=True) / 128 - 1
        loss = F.mse_loss(model(x), x)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"loss {loss.item():.6f}")
