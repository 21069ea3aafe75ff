"""Convert any table and train a small model on two ranks. `tools/demo [FILE.csv]` runs this."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from launch import launch
from torch import nn

import shardload
from shardload import transforms as T


class Model(nn.Module):
    """Numbers, and an embedding of each categorical column, into a small perceptron."""

    def __init__(self, ds, outputs):
        super().__init__()
        numbers = len(ds.fields["x"].columns) if "x" in ds.field_names else 0
        categories = ds.fields["cat"].categories if "cat" in ds.field_names else {}
        self.embeddings = nn.ModuleList(nn.Embedding(len(c) + 1, 4) for c in categories.values())
        inputs = numbers + 4 * len(categories)
        self.layers = nn.Sequential(nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, outputs))

    def forward(self, batch):
        parts = [embed(batch["cat"][:, i]) for i, embed in enumerate(self.embeddings)]
        return self.layers(torch.cat([*parts, batch["x"]] if "x" in batch else parts, dim=1))


def objective(ds):
    """The number of outputs and the loss: classes where the target allows, else regression."""
    y = ds.stats("y")
    low, high, mean, std = float(y.min), float(y.max), float(y.mean), float(y.std) or 1.0
    if ds.fields["y"].classes or (ds.fields["y"].dtype.kind == "i" and low >= 0 and high < 100):
        return int(high) + 1, nn.functional.cross_entropy

    def squared_error(output, target):
        known = ~target.isnan()
        errors = output[known, 0] - (target[known] - mean) / std
        return errors.square().sum() / known.sum().clamp(min=1)

    return 1, squared_error


def train(device, shards):
    ds = shardload.open(shards)
    scale = T.Standardize(ds) if "x" in ds.field_names else None
    batch_size = min(256, max(4, len(ds) // 40))
    loader = shardload.DataLoader(ds, batch_size, shuffle=True, transform=scale, as_dict=True)
    outputs, criterion = objective(ds)
    model = nn.parallel.DistributedDataParallel(Model(ds, outputs).to(device))
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for epoch in range(5):
        total = 0.0
        for batch in loader:
            loss = criterion(model(batch), batch["y"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.detach()
        if dist.get_rank() == 0:
            speed = loader.timing().samples_per_second * dist.get_world_size()
            print(
                f"epoch {epoch}: loss {total / len(loader):.4f}, {speed:,.0f} samples/s,"
                f" memory per rank {memory()}",
                flush=True,
            )


def memory():
    """Private memory, most of it torch's own; the shards' pages are shared by all ranks."""
    status = Path("/proc/self/status")
    if not status.exists():
        return "unknown"
    return f"{int(status.read_text().split('RssAnon:')[1].split()[0]) / 1024:,.0f} MiB"


def generate(path):
    x = np.random.default_rng(0).normal(size=(50_000, 20))
    label = x[:, 0] * x[:, 1] + x[:, 2] > 0
    header = ",".join([*(f"f{i}" for i in range(20)), "label"])
    table = np.column_stack([x, label])
    np.savetxt(path, table, ["%.4f"] * 20 + ["%d"], ",", header=header, comments="")
    return path


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        source = sys.argv[1] if sys.argv[1:] else generate(Path(folder, "demo.csv"))
        shards = Path(folder, "demo.shards")
        convert = [
            sys.executable,
            "-m",
            "shardload",
            "convert",
            source,
            *sys.argv[2:],
            "-o",
            shards,
        ]
        if status := subprocess.call(convert):
            sys.exit(status)
        ds = shardload.open(shards)
        if "y" not in ds.field_names[1:] or ds.fields["y"].shape:
            sys.exit("The demo needs features and one target. Name it with --target.")
        print("\nTraining on two ranks.", flush=True)
        launch(train, 2, shards)
