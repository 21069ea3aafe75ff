"""shardload against every peer that can do the job. `benchmarks/run` installs them and runs this.

    benchmarks/run [wide] [narrow] [cifar] [coco] [--device cuda] [--json results.json]

Each peer first converts the data, has a whole epoch checked, and is tried at each worker count.
The best of those is then measured in a fresh process, the peers taking turns.
"""

import argparse
import importlib.metadata
import importlib.util
import json
import os
import statistics
import sys
import time
import warnings
from pathlib import Path

import torch
from common import DATA, describe_machine, link_speed, samples_per_second
from peers import PEERS
from workloads import WORKLOADS, Coco

from shardload._bench import comparison as bench
from shardload._bench.memory import Peaks
from shardload._doctor import child

NO_NETWORK = {
    "HF_HUB_OFFLINE": "1",
    "HF_DATASETS_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "LITDATA_DISABLE_VERSION_CHECK": "1",
    "LIGHTNING_DISABLE_VERSION_CHECK": "1",
    "AWS_EC2_METADATA_DISABLED": "true",
}
GPU_ONLY = ('shardload, cache="device"', "resident tensor")
DEADLINE = 900


class Passes:
    def __init__(self, start):
        self.start = start

    def __iter__(self):
        return iter(self.start())


def build(workload, peer, workers, device):
    work, function = WORKLOADS[workload], PEERS[peer][0]
    folder = DATA / f"compare-{workload}-{function.__name__.removesuffix('_cached')}"
    folder.mkdir(parents=True, exist_ok=True)
    return Passes(function(work, folder, workers, device))


def tune(workload, peer, device, seconds):
    cores, speeds = len(os.sched_getaffinity(0)), {}
    WORKLOADS[workload].check(build(workload, peer, 0, device))
    for workers in sorted({0, cores // 2, min(cores, 12)}) if PEERS[peer][3] else [0]:
        passes = build(workload, peer, workers, device)
        next(iter(passes))
        speeds[workers] = samples_per_second(passes, seconds / 3, device)
    return max(speeds, key=speeds.get)


def measure(workload, peer, workers, device, seconds):
    importlib.import_module(PEERS[peer][1])
    importlib.import_module("torchvision.io")  # every decoder's start-up is left out alike
    torch.ones(1).to(device)
    peaks, passes = Peaks(), build(workload, peer, workers, device)
    started = time.perf_counter()
    next(batches := iter(passes))
    first = time.perf_counter() - started
    del batches  # ending a pass waits for its workers, which is no part of the first batch
    with peaks.watching():
        samples_per_second(passes, seconds / 2, device)
    speed = samples_per_second(passes, seconds, device)
    peaks.look()
    return speed, first, peaks.private, peaks.shm, device


def in_child(*call):
    return [sys.executable, __file__, "--child", json.dumps(call)]


def compare(workload, peers, device, seconds, rounds):
    coco, settings = isinstance(WORKLOADS[workload], Coco), {}
    print(f"\n{workload}: median (lowest to highest) of {rounds}")
    for peer in peers:
        _, module, does_coco, _ = PEERS[peer]
        if (coco and not does_coco) or (device == "cpu" and peer in GPU_ONLY):
            continue
        if not importlib.util.find_spec(module):
            print(f"  {peer} is not installed")
        elif (
            tuned := child.run(in_child("tune", workload, peer, device, seconds), DEADLINE)
        ).fault:
            print(f"  {peer} {tuned.fault}")
        else:
            settings[peer] = tuned.result
    runs = {peer: [] for peer in settings}
    for _ in range(rounds):
        for peer, workers in settings.items():
            command = in_child("measure", workload, peer, workers, device, seconds)
            runs[peer].append(run := bench.measure(peer, command, DEADLINE))
            assert not run.fault, f"{peer} {run.fault}"
    print(
        f"  {'':26}{'workers':>7}{'samples/s':>38}{'first, ms':>26}"
        f"{'private, MB':>24}{'shm, MB':>20}"
    )
    for peer, results in runs.items():
        columns = (
            ("samples_per_second", 1, 38),
            ("first_batch_seconds", 1e3, 26),
            ("private_bytes", 1e-6, 24),
            ("shm_bytes", 1e-6, 20),
        )
        cells = [
            spread([getattr(r, name) * unit for r in results]).rjust(width)
            for name, unit, width in columns
        ]
        print(f"  {peer:26}{settings[peer] if PEERS[peer][3] else '':>7}{''.join(cells)}")
    return {peer: statistics.median(r.samples_per_second for r in runs[peer]) for peer in runs}


def spread(values):
    return f"{statistics.median(values):,.0f} ({min(values):,.0f} to {max(values):,.0f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seconds", type=float, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", type=Path, help="write the median speeds here, for chart.py")
    options = parser.parse_args()
    describe_machine(options.device)
    modules = {PEERS[peer][1] for peer in options.peers} - {"torch", "numpy", "shardload"}
    print(
        *(
            f"{m} {importlib.metadata.version(m)}"
            for m in sorted(modules)
            if importlib.util.find_spec(m)
        ),
        sep=", ",
    )
    if options.device != "cpu":
        print(f"The host-to-GPU link carries {link_speed(options.device) / 1e9:.1f} GB/s.")
    speeds = {
        name: compare(name, options.peers, options.device, options.seconds, options.rounds)
        for name in options.workloads
    }
    if options.json:
        options.json.write_text(json.dumps(speeds, indent=1))


if __name__ == "__main__":
    os.environ.update(NO_NETWORK)
    if sys.argv[1:2] == ["--child"]:
        warnings.simplefilter("ignore")
        child.announce_ready(DEADLINE)
        action, *arguments = json.loads(sys.argv[2])
        child.announce_result({"tune": tune, "measure": measure}[action](*arguments))
    else:
        main()
