"""Shuffled tables, against `TensorDataset` in torch's DataLoader at its best worker count.

python benchmarks/tables.py [--device cuda]
"""

import argparse
import os
import warnings
from functools import partial

import torch
from common import DATA, alternate, describe_machine, link_speed, report, samples_per_second
from torch.utils.data import DataLoader, TensorDataset

import shardload

#: rows, columns, batch size, numbers of shards
TABLES = {"wide": (335_000, 2760, 1000, (116,)), "narrow": (1_000_000, 32, 64, (1, 1000))}


def table(rows, columns):
    random = torch.Generator().manual_seed(0)
    return torch.rand(rows, columns, generator=random), torch.arange(rows)


def as_shards(x, y, shards):
    size = -(-len(x) // shards) * (x[0].nbytes + y[0].nbytes)
    out = DATA / f"table-{len(x)}x{x.shape[1]}-{shards}.shards"
    return shardload.convert({"x": x, "y": y}, out, shard_size=size)


def torch_loaders(dataset, batch_size, device):
    cores, gpu = len(os.sched_getaffinity(0)), device != "cpu"
    for workers in sorted({0, min(cores, 2), cores // 2, cores * 3 // 4}):
        yield (
            f"torch, {workers} workers",
            DataLoader(
                dataset,
                batch_size,
                shuffle=True,
                num_workers=workers,
                pin_memory=gpu,
                persistent_workers=workers > 0,
            ),
        )


class Resident:
    def __init__(self, x, y, batch_size):
        self.x, self.y, self.batch_size = x, y, batch_size

    def __iter__(self):
        for index in torch.randperm(len(self.x), device=self.x.device).split(self.batch_size):
            yield self.x[index], self.y[index]


def compare(name, device, seconds):
    rows, columns, batch_size, shard_counts = TABLES[name]
    x, y = table(rows, columns)
    peers = dict(torch_loaders(TensorDataset(x, y), batch_size, device))
    ours = partial(shardload.DataLoader, batch_size=batch_size, shuffle=True, device=device)
    loaders = {**peers, "shardload, TensorDataset": ours(TensorDataset(x, y))}
    for shards in shard_counts:
        ds = as_shards(x, y, shards)
        for _ in shardload.DataLoader(ds, 1000, device="cpu"):  # into RAM, where the tensors are
            pass
        count = len(ds._view.reader.split.shards)
        loaders[f"shardload, {count} shards"] = ours(ds, cache="none")
    if device != "cpu":
        loaders['shardload, cache="device"'] = ours(ds, cache="device")
        loaders["resident tensor, by hand"] = Resident(x.to(device), y.to(device), batch_size)
        print(f"\nThe host-to-GPU link allows {link_speed(device) / x[0].nbytes:,.0f} rows/s")

    def arrive(batch):
        return [tensor.to(device, non_blocking=True) for tensor in batch]

    contenders = {}
    for label, loader in loaders.items():
        first_x, first_y = next(iter(loader))
        assert torch.equal(first_x.cpu(), x[first_y.cpu()]), label
        consume = arrive if label in peers and device != "cpu" else None
        contenders[label] = partial(samples_per_second, loader, seconds, device, consume)
        for _ in range(2):  # starts workers, fills caches
            samples_per_second(loader, seconds / 2, device, consume)
    report(f"{rows:,} x {columns:,}, batch {batch_size}, to {device}", alternate(contenders), peers)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("tables", nargs="*", default=list(TABLES))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seconds", type=float, default=1.0)
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "This DataLoader will create")
    describe_machine(options.device)
    for name in options.tables:
        compare(name, options.device, options.seconds)
