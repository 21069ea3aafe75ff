"""From a sampler's arguments and its data set to a shuffle and costs."""

from collections.abc import Sized
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset

from shardload._errors import UsageError, warn
from shardload._loading.dataset import Dataset, as_indices
from shardload._loading.rows import leaves_of
from shardload._order.blocks import BlockShuffle, ShardShuffle
from shardload._order.schedule import Costs
from shardload._order.shuffles import FullShuffle, InOrder, Repeated, Shuffle, WeightedDraws
from shardload._store.folder import LocalFolder
from shardload._text import show_size

_COST_FIELD = "cost"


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
        weights = _per_sample(weights, "weights", size)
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


def costs_for(dataset: Sized, balance: Any) -> Costs | None:
    if balance is None or balance is False:
        return None
    if isinstance(balance, str):
        if balance != "auto":
            raise UsageError(f'balance is {balance!r}; expected "auto", None or a cost per sample.')
        stored = all(
            isinstance(leaf, Dataset)
            and leaf._schema.kind == "detection"
            and _COST_FIELD in leaf.fields
            for leaf in leaves_of(dataset)
        )
        return _stored_costs(dataset) if stored else None
    costs = _per_sample(balance, "balance", len(dataset))
    return partial(
        _plain_costs, np.rint(costs / (costs.max(initial=0) or 1) * 2**32).astype(np.int64)
    )


def _stored_costs(dataset: Any) -> Costs:
    if type(dataset) is Subset:
        chosen = as_indices(dataset.indices, len(dataset.dataset))  # type: ignore[arg-type]
        return partial(_subset_costs, _stored_costs(dataset.dataset), chosen)
    if type(dataset) is ConcatDataset:
        parts = [_stored_costs(part) for part in dataset.datasets]
        return partial(_concat_costs, parts, np.array([0, *dataset.cumulative_sizes]))
    return partial(_read_costs, dataset)


def _read_costs(dataset: Dataset, indices: np.ndarray) -> np.ndarray:
    view = dataset._view
    batch = view.reader.read([dataset._schema.field(_COST_FIELD)], view.rows_of(indices))
    return np.asarray(batch[_COST_FIELD])


def _subset_costs(inner: Costs, chosen: np.ndarray, indices: np.ndarray) -> np.ndarray:
    return inner(chosen[indices])


def _concat_costs(parts: list[Costs], starts: np.ndarray, indices: np.ndarray) -> np.ndarray:
    homes, costs = (
        np.searchsorted(starts[1:], indices, "right"),
        np.empty((len(indices), 3), np.int64),
    )
    for home in np.unique(homes):
        costs[homes == home] = parts[home](indices[homes == home] - starts[home])
    return costs


def _plain_costs(extras: np.ndarray, indices: np.ndarray) -> np.ndarray:
    return np.pad(extras[indices, None], ((0, 0), (2, 0)))


def _per_sample(values: Any, name: str, size: int) -> np.ndarray:
    if isinstance(values, torch.Tensor):
        values = values.detach().cpu().double()
    numbers = np.asarray(values, np.float64)
    if numbers.shape != (size,):
        raise UsageError(
            f"{name} has shape {numbers.shape}; expected one number for each of {size:,} samples."
        )
    if (wrong := np.flatnonzero(~(np.isfinite(numbers) & (numbers >= 0)))).size:
        raise UsageError(
            f"{name}[{wrong[0]}] is {numbers[wrong[0]]}; expected a finite number, 0 or more."
        )
    return numbers
