"""All ranks' outputs of a pass, in data set order."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from shardload._base.errors import UsageError
from shardload._device import gpus
from shardload._device.nested import map_tensors
from shardload._loader.epochs import Epochs, Pass
from shardload._loader.ranks import from_all_ranks, group_is_live
from shardload._order.schedule import Schedule
from shardload._views.mix import Mix


class _Share(NamedTuple):
    problem: str | None  # told to every rank, so that all raise and none waits
    order: Any = None
    indices: Any = None
    outputs: Any = None


def gather(epochs: Epochs, latest: Pass | None, outputs: Any, device: torch.device) -> Any:
    shares = [_share(epochs, latest, outputs)]
    if (ranks := epochs.ranks().size) > 1:
        if not group_is_live() or dist.get_world_size(epochs.group) != ranks:
            raise UsageError(
                f"gather needs a process group of the {ranks} ranks that share the data."
            )
        with gpus.selected(device):
            shares = from_all_ranks(shares[0], epochs.group)
    for rank, share in enumerate(shares):
        if share.problem:
            raise UsageError(f"gather, on rank {rank}: {share.problem}")
        if share.order != shares[0].order:
            raise UsageError(
                f"The ranks disagree on the order: rank 0 has {shares[0].order}, and rank {rank}"
                f" has {share.order}. Give all the same data, seed, batch size and epoch."
            )
    seen, first = np.unique(np.concatenate([s.indices for s in shares]), return_index=True)
    if missed := len(epochs.dataset) - len(seen):
        raise UsageError(
            f"The pass missed {missed:,} of {len(epochs.dataset):,} samples. gather needs a whole"
            " epoch, without drop_last, weights, a smaller num_samples or a resumed start."
        )
    if isinstance(outputs, torch.Tensor):
        return torch.cat([s.outputs for s in shares])[torch.from_numpy(first)].to(outputs.device)
    chained = [output for share in shares for output in share.outputs]
    return [chained[place] for place in first]


def _share(epochs: Epochs, latest: Pass | None, outputs: Any) -> _Share:
    if isinstance(epochs.source, Mix):
        return _Share("a mixture's epoch is no pass over each sample. Give each part a loader.")
    if latest is None:
        return _Share("there has been no pass. Call it after a loop over the loader.")
    schedule = latest.schedule
    if latest.delivered < schedule.steps:
        return _Share(
            f"the pass missed samples, as it ended after {latest.delivered:,} of"
            f" {schedule.steps:,} batches. Let the loop finish."
        )
    indices = _indices(schedule)
    if latest.rival and not np.array_equal(indices, _indices(latest.rival)):
        return _Share(
            "the outputs may be from either of two passes with different orders: one ran inside the"
            " other, or the later was left at its only batch, as by next(iter(loader)). Call gather"
            " right after one loop that runs to its end, or do not shuffle."
        )
    is_tensor = isinstance(outputs, torch.Tensor)
    if not (outputs.ndim if is_tensor else isinstance(outputs, Sequence | np.ndarray)):
        return _Share(f"got {outputs!r:.60}; expected a tensor or a list, an entry per sample.")
    if len(outputs) != len(indices):
        return _Share(
            f"got {len(outputs):,} outputs for {len(indices):,} samples. Give one per sample:"
            " torch.cat the batches' tensors, or extend a list."
        )
    order = {**epochs.fixed_state(), "batch_size": epochs.batch_size}
    if not order["shuffle"].startswith("none"):
        order.update(seed=latest.seed, epoch=latest.ticket.epoch)
    on_cpu = map_tensors(  # a copy, as a pickled slice would take its whole storage along
        lambda tensor: tensor.detach().to("cpu", copy=True), outputs if is_tensor else list(outputs)
    )
    return _Share(None, order, indices, on_cpu)


def _indices(schedule: Schedule) -> np.ndarray:
    return np.concatenate([np.empty(0, np.int64), *(run.indices for run in schedule.runs())])
