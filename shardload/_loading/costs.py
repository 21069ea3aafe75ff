"""What each sample costs, for balancing: given by the user, or stored with the data."""

from collections.abc import Sized
from functools import partial
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Subset

from shardload._errors import UsageError
from shardload._loading.arguments import per_sample
from shardload._loading.dataset import Dataset, as_indices
from shardload._loading.rows import leaves_of
from shardload._order.schedule import Costs

_COST_FIELD = "cost"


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
    costs = per_sample(balance, "balance", len(dataset))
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
