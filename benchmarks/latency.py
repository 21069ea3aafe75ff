"""Time to the first batch, the gap between epochs, and what ten times the data changes.

python benchmarks/latency.py [wide] [narrow] [--device cuda]
"""

import argparse
import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor

import torch
from common import DATA, describe_machine, private_mb, samples_per_second

import shardload

#: columns, batch size, rows and shards of the smaller size
TABLES = {"wide": (2760, 1000, 33_500, 12), "narrow": (32, 64, 1_000_000, 100)}


def prepare(columns, rows, shards):
    x = torch.rand(1, columns).expand(rows, columns)
    out = DATA / f"latency-{rows}x{columns}.shards"
    if not (out / "manifest.json").exists():
        size = -(-rows // shards) * (4 * columns + 8)
        shardload.convert({"x": x, "y": torch.arange(rows)}, out, shard_size=size)
    for shard in out.glob("*.arrow"):
        shard.read_bytes()  # warm
    return out


def measure(path, batch_size, device, seconds):
    """In a process of its own, so that nothing is set up yet but CUDA itself."""
    torch.ones(1).to(device).add_(1).cpu()
    loader = shardload.DataLoader(
        shardload.open(path), batch_size, True, device=device, cache="none"
    )
    waits, peak, started = [], 0, time.perf_counter()
    for _ in range(4):
        for step, _ in enumerate(loader):
            if step == 0:
                waits.append(time.perf_counter() - started)
            if step % max(1, len(loader) // 30) == 0:
                peak = max(peak, private_mb())
            started = time.perf_counter()
    speed = samples_per_second(loader, seconds, device)
    return waits[0] * 1000, statistics.median(waits[1:]) * 1000, speed, peak


def main(tables, device, size, seconds, rounds):
    describe_machine(device)
    print(f"{'':32}{'first batch':>12}{'epoch gap':>11}{'samples/s':>13}{'private':>10}")
    for name in tables:
        columns, batch_size, rows, shards = TABLES[name]
        paths = {
            scale: prepare(columns, rows * scale, shards * scale) for scale in (size, 10 * size)
        }
        results = {scale: [] for scale in paths}
        for scale in [*paths] * rounds:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                job = pool.submit(measure, paths[scale], batch_size, device, seconds)
                results[scale].append(job.result())
        for scale, figures in results.items():
            first, gap, speed, memory = map(statistics.median, zip(*figures, strict=True))
            label = f"{name}, {rows * scale:,} in {shards * scale:,}"
            print(f"{label:32}{first:9.1f} ms{gap:8.1f} ms{speed:13,.0f}{memory:7.0f} MB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("tables", nargs="*", default=list(TABLES))
    parser.add_argument("--size", type=int, default=1, help="multiplies the rows and shards")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seconds", type=float, default=2.0)
    parser.add_argument("--rounds", type=int, default=3)
    main(**vars(parser.parse_args()))
