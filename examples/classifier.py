"""A small image classifier with random weights, to try qplan on. In the current folder:

python classifier.py save      writes model.pt, and an input for it in in.npz
python classifier.py compare   compares out.npz with what PyTorch gives for in.npz
"""

import sys

import numpy as np
import torch
from torch import nn


def build() -> nn.Module:
    torch.manual_seed(0)
    blocks = [
        nn.Sequential(nn.Conv2d(before, after, 3, stride=2, padding=1), nn.BatchNorm2d(after), nn.ReLU())
        for before, after in ((3, 16), (16, 32), (32, 64), (64, 128))
    ]
    return nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10)).eval()


def save() -> None:
    torch.save(build(), "model.pt")
    np.savez("in.npz", x=torch.randn(1, 3, 96, 96).numpy())


def compare() -> None:
    with torch.no_grad():
        expected = build()(torch.from_numpy(np.load("in.npz")["x"])).numpy()
    error = np.abs(np.load("out.npz")["output"] - expected).max() / np.abs(expected).max()
    print(f"the bundle differs from PyTorch by {error:.1e} of the largest output")
    sys.exit(0 if error <= 1e-3 else 1)


if __name__ == "__main__":
    commands = {"save": save, "compare": compare}
    if len(sys.argv) != 2 or sys.argv[1] not in commands:
        sys.exit(__doc__)
    commands[sys.argv[1]]()
