"""The layers are dealt over four GPUs. The loss is on another than the last layer, and the skips are never moved."""

import sys

import torch
from conv_autoencoder import Denoiser, pictures

torch.manual_seed(0)
model = Denoiser(int(sys.argv[2]))
for index, part in enumerate([model.stem, *model.down, *model.up, model.head]):
    part.to(f"cuda:{index // 2}")
criterion = torch.nn.MSELoss().to("cuda:0")
optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
for _ in range(int(sys.argv[1])):
    noisy, clean = (images.to("cuda:0") for images in pictures())
    loss = criterion(model(noisy), clean)
    print(f"loss {loss.item():.6f}")
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
