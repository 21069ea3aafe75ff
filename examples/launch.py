"""Run a function on several ranks, under `torchrun` or by `mp.spawn`. Shared by the examples."""

import os
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing as mp


def launch(train, ranks, *arguments):
    """Call `train(device, *arguments)` on each rank, with the process group up."""
    if "RANK" in os.environ:  # torchrun has started the ranks
        local = int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"])
        _run(*local, {}, train, arguments)
        return
    with tempfile.TemporaryDirectory() as folder:
        mp.spawn(_spawned, (ranks, Path(folder, "ranks").as_uri(), train, arguments), ranks)


def _spawned(rank, ranks, meeting_place, train, arguments):
    torch.set_num_threads(max(1, torch.get_num_threads() // ranks))
    group = {"init_method": meeting_place, "rank": rank, "world_size": ranks}
    _run(rank, ranks, group, train, arguments)


def _run(local_rank, local_ranks, group, train, arguments):
    gpus = torch.cuda.device_count()
    device = torch.device("cuda", local_rank % gpus) if gpus else torch.device("cpu")
    if gpus:
        torch.cuda.set_device(device)  # the loader's device="auto" follows this
    dist.init_process_group("nccl" if gpus >= local_ranks else "gloo", **group)
    try:
        train(device, *arguments)
    finally:
        dist.destroy_process_group()
