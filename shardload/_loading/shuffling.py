"""From a sampler's arguments and its data set to a shuffle."""

from collections.abc import Sized
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Subset

from shardload._errors import UsageError, warn
from shardload._loading.arguments import per_sample
from shardload._loading.dataset import Dataset, as_indices
from shardload._loading.rows import leaves_of
from shardload._order.blocks import BlockShuffle, ShardShuffle
from shardload._order.shuffles import FullShuffle, InOrder, Repeated, Shuffle, WeightedDraws
from shardload._store.folder import LocalFolder
from shardload._text import show_size


def shuffle_for(dataset: Sized, shuffle: Any, weights: Any, length: int) -> Shuffle:
    size = len(dataset)
    if shuffle not in (None, False, True, "blocks"):
        raise UsageError(f'shuffle is {shuffle!r}; expected False, True or "blocks".')
    if length and not size:
        raise UsageError(f"num_samples is {length:,}, but the data set is empty.")
    if weights is not None:
        if shuffle == "blocks":
            raise UsageError(
                'weights= draws at random, so it cannot be used with shuffle="blocks".'
            )
        weights = per_sample(weights, "weights", size)
        if not weights.any():
            raise UsageError("weights are all 0; at least one sample needs a positive weight.")
        return WeightedDraws(weights)
    edges = _remote_shard_edges(dataset) if size else None
    once: Shuffle
    if shuffle == "blocks" and edges is not None:
        once = ShardShuffle(edges)
    elif shuffle == "blocks":
        once = BlockShuffle.fitting(size, max(map(_row_bytes, _shards_in(dataset)), default=1))
    elif shuffle:
        once = FullShuffle(size)
    else:
        once = InOrder(size, None if edges is None else -(-size // (len(edges) - 1)))
    return Repeated(once, size) if length > size else once


def warn_if_scattered(dataset: Sized, shuffle: Any) -> None:
    """The order is the user's to choose, so we only tell."""
    if not shuffle or shuffle == "blocks" or not (shards := _shards_in(dataset)):
        return
    size = sum(len(ds) * _row_bytes(ds) for ds in shards)
    size = size * len(dataset) // max(1, sum(map(len, leaves_of(dataset))))
    reader = min((ds._view.reader for ds in shards), key=lambda reader: reader.room)
    if size > reader.room:
        home = "RAM" if isinstance(reader.folder, LocalFolder) else "cache"
        warn(
            f"shuffle=True reads {show_size(size)} at random, with {show_size(reader.room)} of"
            f' {home}. shuffle="blocks" would be much faster.'
        )


def _shards_in(dataset: Any) -> list[Dataset]:
    return [leaf for leaf in leaves_of(dataset) if isinstance(leaf, Dataset)]


def _row_bytes(dataset: Dataset) -> int:
    return dataset._view.reader.row_bytes(dataset._samples.fields)


def _remote_shard_edges(dataset: Any) -> np.ndarray | None:
    """The index at which each shard starts, then the size. None unless remote and in order."""
    if isinstance(dataset, Dataset):
        reader, rows = dataset._view.reader, dataset._view.rows
        return None if isinstance(reader.folder, LocalFolder) else _within(reader.starts, rows)
    if type(dataset) is Subset and (edges := _remote_shard_edges(dataset.dataset)) is not None:
        return _within(edges, as_indices(dataset.indices, edges[-1]))
    if type(dataset) is ConcatDataset:
        parts = [_remote_shard_edges(part) for part in dataset.datasets]
        starts = [0, *dataset.cumulative_sizes[:-1]]
        moved = [
            part + start for part, start in zip(parts, starts, strict=True) if part is not None
        ]
        return np.concatenate(moved) if len(moved) == len(parts) else None
    return None


def _within(edges: np.ndarray, rows: np.ndarray | None) -> np.ndarray | None:
    if rows is None:
        return edges
    return np.searchsorted(rows, edges) if (rows[1:] >= rows[:-1]).all() else None
