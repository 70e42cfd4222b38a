"""The joint loss takes outputs from two GPUs, and the losses are added where they are."""

import sys

import torch
import torch.nn.functional as F
from two_models import CLASSES, Tower, endless, loaders

torch.manual_seed(0)
seeing, hearing = Tower(256, CLASSES).cuda(0), Tower(128, 1).cuda(1)
model = torch.nn.ModuleList([seeing, hearing])
optimizers = [torch.optim.Adam(seeing.parameters(), 1e-3), torch.optim.SGD(hearing.parameters(), 0.05, 0.9)]
pictures, recordings = map(endless, loaders())
for _ in range(int(sys.argv[1])):
    (image, label), (sound, quantity) = next(pictures), next(recordings)
    seen, logits = seeing(image.cuda(0))
    heard, estimate = hearing(sound.cuda(1))
    disagreement = 1 - F.cosine_similarity(seen, heard).mean()
    loss = F.cross_entropy(logits, label.cuda(0)) + F.mse_loss(estimate, quantity.cuda(1)) + disagreement
    model.zero_grad()
    loss.backward()
    for optimizer in optimizers:
        optimizer.step()
    print(f"loss {loss.item():.6f}  cosine loss {disagreement.item():.6f}")
