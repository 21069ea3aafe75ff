"""The wide-table example's training speed, against the same steps with no loading at all.

python benchmarks/training.py [--device cuda]
"""

import argparse
import itertools
import sys
from functools import partial
from pathlib import Path

import torch
from common import DATA, alternate, describe_machine, report, samples_per_second

import shardload
from shardload import transforms as T

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))
from wide_table_ddp import CHANNELS, READINGS, network, step


def main(device, rows, seconds, rounds):
    describe_machine(device)
    x = torch.rand(rows, CHANNELS, READINGS, generator=torch.Generator().manual_seed(0))
    ds = shardload.convert({"x": x, "y": torch.arange(rows) % 2}, DATA / f"training-{rows}.shards")
    del x
    scale = T.Standardize(ds, center="median", group_size=READINGS)
    loaders = {
        f'shardload, cache="{cache}"': shardload.DataLoader(
            ds, 1000, shuffle=True, transform=scale, cache=cache, device=device
        )
        for cache in ("none", "device")
    }
    loaders["no loading"] = list(itertools.islice(loaders['shardload, cache="none"'], 10))
    model = network().to(device)
    optimizer = torch.optim.Adam(model.parameters())

    def train(batch):
        step(model, optimizer, *batch)

    contenders = {
        name: partial(samples_per_second, loader, seconds, device, train)
        for name, loader in loaders.items()
    }
    alternate(contenders, 1)
    report("Training on the wide table", alternate(contenders, rounds), ["no loading"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--seconds", type=float, default=1.0)
    parser.add_argument("--rounds", type=int, default=5)
    main(**vars(parser.parse_args()))
