"""The wrapper hides the model's own methods, so the script unwraps it. On CUDA, only one GPU then works."""

import sys

import torch
from shared_layer import FEATURES, TwoTasks, task_loss

torch.manual_seed(0)
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
model = torch.nn.DataParallel(TwoTasks()).to(device)
model = model.module
optimizers = model.optimizers()
for _ in range(int(sys.argv[1])):
    for task, optimizer in optimizers.items():
        x = torch.randn(512, FEATURES).to(device)
        loss = task_loss(task, model(x, task=task), x)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"loss {loss.item():.6f}")
