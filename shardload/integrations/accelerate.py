"""Hugging Face Accelerate."""

from functools import partial
from typing import Any

from accelerate.data_loader import BatchSamplerShard
from torch.utils.data import BatchSampler

from shardload._base.errors import UsageError
from shardload._loader.loader import DataLoader
from shardload.integrations._accelerate import join, marked

__all__ = ["prepare"]


def prepare(accelerator: Any, loader: DataLoader[Any], *, for_metrics: bool = False) -> Any:
    """The loader, as from `accelerator.prepare`, and such that `save_state` keeps its place.

    With `for_metrics` it suits `gather_for_metrics` instead: the data is in order, and all ranks
    have full batches, by repeats that are then dropped from what is gathered.

    >>> from shardload.integrations.accelerate import prepare
    >>> loader = prepare(accelerator, DataLoader(ds, 4, shuffle=True))  # doctest: +SKIP
    """
    if not isinstance(loader, DataLoader):
        raise UsageError(
            f"prepare takes a shardload.DataLoader; got a {type(loader).__name__}. Anything else"
            " goes to accelerator.prepare."
        )
    if for_metrics:
        return in_order(accelerator, loader, loader.batch_size)
    join(accelerator, loader)
    if loader.own_order:
        accelerator.register_for_checkpointing(loader)
    return loader


def in_order(accelerator: Any, loader: DataLoader[Any], batch_size: int | None) -> DataLoader[Any]:
    epochs = loader.own_order
    if epochs is None or not (loader.batch_size and batch_size) or loader.drop_last:
        raise UsageError(
            "A loader for gathered metrics takes every sample, in order. Give it a data set with"
            " indices and a batch_size, and no sampler or drop_last."
        )
    loader.suggest_device(accelerator.device if accelerator.device_placement else "cpu")
    rank, ranks = accelerator.process_index, accelerator.num_processes
    if epochs.group is not None:
        rank, ranks = epochs.ranks().rank, epochs.ranks().size
    batches = BatchSampler(range(len(loader.dataset)), batch_size, drop_last=False)
    other = loader.following(BatchSamplerShard(batches, ranks, rank) if ranks > 1 else batches)
    in_last_step = len(loader.dataset) % (batch_size * ranks)
    other.wrap_pass = partial(marked, accelerator.gradient_state, in_last_step)
    other.total_batch_size = batch_size * ranks
    return other
