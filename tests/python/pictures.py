"""Datasets for `tutti run --data`, and a script that trains on them. test_data.py runs it."""

import os
import random
import warnings

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import Dataset, random_split

import tutti
from cluster import answer

SIDE = 64


class Pictures(Dataset):
    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        if folder := os.environ.get("LOADED"):
            with open(os.path.join(folder, os.environ["MACHINE"]), "a") as log:
                print(index, file=log)
        picture = torch.randn(3, SIDE, SIDE, generator=torch.Generator().manual_seed(index), dtype=torch.float64)
        picture += torch.randn_like(picture) * random.random() + float(os.environ.get("BRIGHTER", 0))
        return {"picture": picture.flip(2) if torch.rand(()) < 0.5 else picture, "label": index % 5}


class Flawed(Dataset):
    def __len__(self):
        return 16

    def __getitem__(self, index):
        return torch.full([3 if index == 11 else 2], 1 / (index - 5))


class Unordered(Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return {"up": index, "down": -index} if index < 4 else {"down": -index, "up": index}


def datasets():
    return {"train": Pictures(int(os.environ.get("PICTURES", 60))), "flawed": Flawed(), "unordered": Unordered()}


def bytes_sent():
    """On the network of this namespace."""
    with open("/proc/self/net/dev") as interfaces:
        return next((int(line.split()[9]) for line in interfaces if line.split()[0] == "eth0:"), 0)


def train(strategy):
    tutti.configure(strategy=strategy)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 4, 8, 8), nn.Tanh(), nn.Flatten(), nn.Linear(256, 5)).double().to("tutti")
    sgd, losses = torch.optim.SGD(model.parameters(), 0.1), []
    pictures, _ = random_split(tutti.data()["train"], [52, 8])
    before = bytes_sent()
    for _ in range(2):
        for batch in tutti.DataLoader(pictures, 12, shuffle=True, num_workers=2):
            sgd.zero_grad()
            loss = F.cross_entropy(model(batch["picture"].mul_(0.5)), batch["label"])
            loss.backward()
            sgd.step()
            losses.append(loss.item())
    return {"losses": losses, "sent": bytes_sent() - before}


def batches():
    """As the script reads them, and the labels that PyTorch's own loader gives."""
    found = []
    for loader in (tutti.DataLoader, torch.utils.data.DataLoader):
        torch.manual_seed(1)
        found.append(list(loader(tutti.data()["train"], batch_size=25, shuffle=True, drop_last=True)))
    sums = [batch["picture"].cpu().sum((1, 2, 3)).tolist() for batch in found[0]]
    return {"sums": sums, "labels": [[batch["label"].tolist() for batch in each] for each in found]}


def unordered():
    loader = tutti.DataLoader(tutti.data()["unordered"], 4)
    return [[(key, field.tolist()) for key, field in batch.items()] for batch in loader]


def warnings_after_a_change():
    pictures = tutti.data()["train"]
    pictures.count = 12
    with warnings.catch_warnings(record=True) as caught:
        iter(tutti.DataLoader(pictures))
    return [str(warning.message) for warning in caught]


def errors():
    tutti.configure(strategy="data")
    found = []
    for batch in ([4, 3, 2, 5], [8, 9, 10, 11], [0, 1, 2, 3]):
        try:
            (x,) = tutti.DataLoader(tutti.data()["flawed"], batch_sampler=[batch])
            found.append((x * 2).sum(1).tolist())
        except tutti.Error as error:
            found.append(str(error))
    return found


if __name__ == "__main__":
    answer(lambda request: globals()[request[0]](*request[1:]))
