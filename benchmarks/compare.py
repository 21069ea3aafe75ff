"""shardload against every peer that can do the job. `benchmarks/run` installs them and runs this.

    benchmarks/run [wide] [narrow] [cifar] [photos] [coco] [--on cuda:2 cuda:16 cpu:16]

Each peer converts the data, has a whole epoch checked, and is tried with several settings. Then
the loaders take turns, each at its best.
"""

import argparse
import importlib.metadata
import importlib.util
import json
import os
import statistics
import time
from pathlib import Path

import torch
from common import DATA, describe_machine, link_speed
from contender import Contender
from peers import PEERS
from workloads import workloads

OFFLINE_AND_QUIET = {
    "HF_HUB_OFFLINE": "1",
    "HF_DATASETS_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
    "LITDATA_DISABLE_VERSION_CHECK": "1",
    "LIGHTNING_DISABLE_VERSION_CHECK": "1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "JAX_PLATFORMS": "cpu",
    "TQDM_DISABLE": "1",
}
CORES = sorted(os.sched_getaffinity(0))
PAUSE = 0.1  # seconds, for what the last contender was reading ahead


def at_once(contenders, *call):
    return {each: each.answer() for each in [each.ask(*call) for each in contenders]}


def in_turn(contenders, *call):
    return {each: time.sleep(PAUSE) or each.ask(*call).answer() for each in contenders}


def checked(contenders, work, device):
    """Those that do the job."""
    able = [each for each in contenders if isinstance(work, PEERS[each.peer].does)]
    able = [each for each in able if device != "cpu" or not PEERS[each.peer].cached]
    at_once(able, "keep_to", CORES)
    return [each for each, passed in at_once(able, "check", work, device).items() if passed]


def compare(contenders, work, device, cores, options):
    """Each contender's median speed."""
    at_once(contenders, "keep_to", CORES[:cores])
    settings = in_turn(contenders, "tune", work, device, options.seconds / 2)
    contenders = [each for each in contenders if settings[each]]
    rounds = [in_turn(contenders, "speed", options.seconds) for _ in range(options.rounds)]
    at_once(contenders, "drop")
    print(f"\n{work.name} to {device} from {cores} cores: median, lowest and highest samples/s")
    medians = {}
    for each in contenders:
        if None in (speeds := [found[each] for found in rounds]):
            continue
        medians[each.peer], setting = statistics.median(speeds), settings[each]
        figures = "".join(f"{x:14,.0f}" for x in (medians[each.peer], min(speeds), max(speeds)))
        notes = [f"{setting.workers} workers"] * PEERS[each.peer].tuned
        notes += ["GPU decoding"] * setting.gpu_decodes
        if options.costs:
            notes.append(costs(each.peer, work, setting, cores, options))
        print(f"  {each.peer:18}{figures}  {', '.join(notes)}", flush=True)
    return medians


def costs(peer, work, setting, cores, options):
    fresh = Contender(peer, options.patience)
    fresh.ask("keep_to", CORES[:cores]).answer()
    found = fresh.ask("costs", work, setting, options.seconds).answer()
    fresh.end()
    return f"first batch {found[0] * 1e3:,.0f} ms, {found[1] / 1e6:,.0f} MB" if found else "failed"


def installed(peers):
    for peer in peers:
        if importlib.util.find_spec(module := PEERS[peer].module):
            if module not in ("torch", "numpy", "shardload"):
                print(module, importlib.metadata.version(module))
            yield peer
        else:
            print(f"{peer} is not installed")


def place(text):
    device, _, cores = text.partition(":")
    if device not in ("cpu", "cuda") or int(cores) > len(CORES):
        raise ValueError(text)
    return device, int(cores)


def main():
    usual = "cuda" if torch.cuda.is_available() else "cpu"
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("workloads", nargs="*", default=list(workloads()))
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--on", nargs="+", type=place, metavar="DEVICE:CORES")
    parser.add_argument("--pictures", type=int, help="in an epoch of photos or COCO")
    parser.add_argument("--wide-rows", type=int, default=100_000, help="each peer stores a copy")
    parser.add_argument("--seconds", type=float, default=1)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--patience", type=float, default=200, help="seconds to wait for a peer")
    parser.add_argument("--costs", action="store_true", help="also memory and the first batch")
    parser.add_argument("--json", type=Path, help="write the median speeds here, for chart.py")
    options = parser.parse_args()
    places = options.on or [(usual, n) for n in sorted({min(2, len(CORES)), min(16, len(CORES))})]
    pictures = options.pictures or (500 if set(places) == {("cpu", 2)} else 4000)
    works = workloads(pictures, options.wide_rows)
    describe_machine(usual)
    if usual != "cpu":
        print(f"The host-to-GPU link carries {link_speed(usual) / 1e9:.1f} GB/s.")
    DATA.mkdir(parents=True, exist_ok=True)
    contenders = [Contender(peer, options.patience) for peer in installed(options.peers)]
    speeds = {}
    try:
        for work in map(works.__getitem__, options.workloads):
            work.generate()
            able = {device: checked(contenders, work, device) for device in dict(places)}
            for device, cores in places:
                found = compare(able[device], work, device, cores, options)
                speeds.setdefault(f"{device}:{cores}", {})[work.name] = found
                if options.json:
                    options.json.write_text(json.dumps(speeds, indent=1))
    finally:
        for each in contenders:
            each.end()


if __name__ == "__main__":
    os.environ.update(OFFLINE_AND_QUIET)
    main()
