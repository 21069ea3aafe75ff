"""CIFAR-10 with crop, flip and normalisation, against torchvision's data set in torch's loader.

python benchmarks/cifar.py [--root FOLDER] [--train]
taskset -c 0,1 python benchmarks/cifar.py --train      # on two cores
"""

import argparse
import os
import pickle
import sys
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torchvision
from common import DATA, alternate, describe_machine, report, samples_per_second
from torchvision import transforms

import shardload

MEAN, STD = (0.4914, 0.4822, 0.4465), (0.247, 0.243, 0.261)
BATCH = 800


class Unchecked(torchvision.datasets.CIFAR10):
    """Takes generated files too."""

    def _check_integrity(self):
        return True

    def _load_meta(self):
        pass


def generated():
    """Noise of the real set's size and layout."""
    folder, random = DATA / "cifar" / Unchecked.base_folder, np.random.default_rng(0)
    if not (folder / "batches.meta").exists():
        folder.mkdir(parents=True, exist_ok=True)
        for name, _ in Unchecked.train_list + Unchecked.test_list:
            data = random.integers(0, 256, (10_000, 3072), np.uint8)
            labels = random.integers(0, 10, 10_000).tolist()
            (folder / name).write_bytes(pickle.dumps({"data": data, "labels": labels}))
        (folder / "batches.meta").write_bytes(pickle.dumps({"label_names": list("0123456789")}))
    return folder.parent


def main(options):
    device, cores = options.device, len(os.sched_getaffinity(0))
    describe_machine(device)
    root = options.root or generated()
    steps = transforms.RandomCrop(32, padding=4), transforms.RandomHorizontalFlip()
    steps = transforms.Compose([*steps, transforms.ToTensor(), transforms.Normalize(MEAN, STD)])
    reference, ds = Unchecked(root, transform=steps), shardload.convert(root, DATA / "cifar.shards")

    def theirs(workers):
        tuning = {"pin_memory": device != "cpu", "persistent_workers": workers > 0}
        return warm(
            torch.utils.data.DataLoader(reference, BATCH, True, num_workers=workers, **tuning)
        )

    def ours(cache):
        loader = shardload.DataLoader(ds, BATCH, True, device=device, transform=steps, cache=cache)
        samples_per_second(loader, 0.2, device)
        return loader

    def speed(loader, use=lambda *_: None):
        def consume(batch):
            use(*(field.to(device, non_blocking=True) for field in batch))

        return samples_per_second(loader, options.seconds, device, consume)

    counts = options.workers or sorted({0, cores // 2, max(1, cores - 2), cores})
    sweep = {workers: speed(theirs(workers)) for workers in counts}
    print("torch's loader by workers:", {workers: round(rate) for workers, rate in sweep.items()})
    best = f"torch, {max(sweep, key=sweep.get)} workers"
    loaders = {best: theirs(max(sweep, key=sweep.get)), "shardload": ours("auto")}
    if device != "cpu":
        loaders['shardload, cache="none"'] = ours("none")
    figures = alternate({n: partial(speed, x) for n, x in loaders.items()}, options.rounds)
    report("Loading", figures, [best], "images/s")

    if options.train:
        sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))
        from cifar import network, step

        model = network().to(device)
        train = partial(step, model, torch.optim.AdamW(model.parameters()))
        loaders = {"no loading": list(loaders["shardload"]), **loaders}
        speed(loaders["no loading"][-2:], train)
        figures = alternate(
            {n: partial(speed, x, train) for n, x in loaders.items()}, options.rounds
        )
        report("Training the example's network", figures, ["no loading"], "images/s")


def warm(loader):
    next(iter(loader))  # starts the workers
    return loader


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--root", help="holds cifar-10-batches-py; by default it is generated")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--workers", type=int, nargs="+", help="to try for torch's loader")
    parser.add_argument("--seconds", type=float, default=3)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--train", action="store_true", help="also time a training loop")
    main(parser.parse_args())
