"""The code stays on the encoder's GPU, and the target on the first: on CUDA, each is an error."""

import sys

import torch
import torch.nn.functional as F
from encoder_decoder import Autoencoder, waves

torch.manual_seed(0)
model = Autoencoder()
model.encoder.to("cuda:0")
model.decoder.to("cuda:1")
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
for _ in range(int(sys.argv[1])):
    x = waves(256).cuda()
    loss = F.mse_loss(model(x), x)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"loss {loss.item():.6f}")
