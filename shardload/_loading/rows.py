"""The data sets that can be read by whole runs, in threads, behind one interface."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np
import torch
import xxhash
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from shardload._loading.dataset import Dataset, as_indices
from shardload._loading.dense import read_dense
from shardload._loading.device_cache import DeviceCache
from shardload._loading.samples import Values
from shardload._loading.transfer import Transfer
from shardload._order.permutation import derive
from shardload.transforms._base import Tilewise


class Rows(Protocol):
    #: Equal for data sets whose samples can share a batch.
    form: list[Any]

    def read(self, indices: np.ndarray, transfer: Transfer) -> list[Values]:
        """New tensors on the transfer's device. Safe in threads."""

    def ask_ahead(self, indices: np.ndarray) -> None: ...

    def leaves(self) -> Iterator[ShardRows | TensorRows]: ...


def rows_of(dataset: Any) -> Rows | None:
    """None for other data sets. Types must be exact, since a subclass may change the samples."""
    if type(dataset) is Dataset:
        return ShardRows(dataset)
    if type(dataset) is TensorDataset:
        plain = all(
            type(t) is torch.Tensor
            and t.layout == torch.strided
            and not t.requires_grad
            and not t.is_quantized
            for t in dataset.tensors
        )
        return TensorRows(dataset.tensors) if plain and dataset.tensors else None
    if type(dataset) is Subset and (inner := rows_of(dataset.dataset)):
        if isinstance(inner, ShardRows):
            return ShardRows(inner.dataset.subset(dataset.indices))
        return SubsetRows(inner, as_indices(dataset.indices, len(dataset.dataset)))  # type: ignore[arg-type]
    if type(dataset) is ConcatDataset:
        parts = [part for part in map(rows_of, dataset.datasets) if part]
        if len(parts) == len(dataset.datasets) and all(p.form == parts[0].form for p in parts):
            return ConcatRows(parts, np.array([0, *dataset.cumulative_sizes]))
    return None


def leaves_of(dataset: Any) -> list[Any]:
    """The data sets inside `Subset` and `ConcatDataset`."""
    if type(dataset) is Subset:
        return leaves_of(dataset.dataset)
    if type(dataset) is ConcatDataset:
        return [leaf for part in dataset.datasets for leaf in leaves_of(part)]
    return [dataset]


def identity_of(dataset: Any) -> str:
    """All of the values for shards, a sample of them for tensors, and else the type and length."""
    parts: list[Any] = [type(dataset).__name__]
    if isinstance(dataset, Dataset):
        parts = [dataset._view.identity]
    elif type(dataset) is Subset:
        indices = np.asarray(torch.as_tensor(dataset.indices).cpu(), np.int64)
        parts += [identity_of(dataset.dataset), xxhash.xxh3_64_hexdigest(indices.tobytes())]
    elif type(dataset) is ConcatDataset:
        parts += map(identity_of, dataset.datasets)
    elif isinstance(dataset, TensorDataset):
        for tensor in (t.detach() for t in dataset.tensors if t.layout == torch.strided):
            some = tensor[:: max(1, len(tensor) // 256)].cpu().clone().reshape(-1)
            parts.append(xxhash.xxh3_64_hexdigest(some.view(torch.uint8).numpy().data))
    return f"{derive(len(dataset), *parts):016x}"


class ShardRows:
    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset
        self.caches: dict[torch.device, DeviceCache] = {}
        self.tilewise: Tilewise | None = None  # see `read_dense`
        samples = dataset._samples
        self.form: list[Any] = [
            (field.type, field.shape) if field.dense else field.kind for field in samples.fields
        ]

    def read(self, indices: np.ndarray, transfer: Transfer) -> list[Values]:
        cache = self.caches.get(transfer.device)
        if cache and cache.ready and len(self.dataset):
            return cache.read(indices, transfer)
        if self.dataset._samples.plain:
            return read_dense(self.dataset, indices, transfer, self.tilewise)
        return self.dataset._read(indices, transfer)

    def ask_ahead(self, indices: np.ndarray) -> None:
        view = self.dataset._view
        view.reader.ask_ahead(self.dataset._samples.fields, view.rows_of(indices))

    def leaves(self) -> Iterator[ShardRows]:
        yield self


class TensorRows:
    def __init__(self, tensors: tuple[torch.Tensor, ...]) -> None:
        self.tensors = tensors
        self.form: list[Any] = [
            (str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape[1:]))
            for tensor in tensors
        ]

    def read(self, indices: np.ndarray, transfer: Transfer) -> list[Values]:
        return [self._gather(tensor, indices, transfer) for tensor in self.tensors]

    def ask_ahead(self, indices: np.ndarray) -> None:
        """They are in memory."""

    def leaves(self) -> Iterator[TensorRows]:
        yield self

    @staticmethod
    def _gather(tensor: torch.Tensor, indices: np.ndarray, transfer: Transfer) -> torch.Tensor:
        index, shape = torch.from_numpy(indices), (len(indices), *tensor.shape[1:])
        if not tensor.is_cpu or not math.prod(shape):
            return tensor[index.to(tensor.device)].to(transfer.device)
        transfer.take(tensor, index, out := transfer.empty(shape, tensor.dtype))
        return out.to(transfer.device)


class SubsetRows:
    def __init__(self, inner: Rows, indices: np.ndarray) -> None:
        self.inner, self.indices, self.form = inner, indices, inner.form

    def read(self, indices: np.ndarray, transfer: Transfer) -> list[Values]:
        return self.inner.read(self.indices[indices], transfer)

    def ask_ahead(self, indices: np.ndarray) -> None:
        self.inner.ask_ahead(self.indices[indices])

    def leaves(self) -> Iterator[ShardRows | TensorRows]:
        return self.inner.leaves()


class ConcatRows:
    def __init__(self, parts: list[Rows], starts: np.ndarray) -> None:
        self.parts, self.starts, self.form = parts, starts, parts[0].form

    def read(self, indices: np.ndarray, transfer: Transfer) -> list[Values]:
        homes = np.searchsorted(self.starts[1:], indices, side="right")
        pieces = [
            self.parts[home].read(indices[homes == home] - self.starts[home], transfer)
            for home in np.unique(homes)
        ]
        if len(pieces) == 1:
            return pieces[0]
        places = np.argsort(np.argsort(homes, kind="stable"))
        columns: list[Values] = []
        for column in zip(*pieces, strict=True):
            if all(
                isinstance(c, torch.Tensor) and c[0].shape == column[0][0].shape for c in column
            ):
                columns.append(torch.cat(column).index_select(0, transfer.send(places)))
            else:
                chained = [sample for piece in column for sample in piece]
                columns.append([chained[place] for place in places])
        return columns

    def ask_ahead(self, indices: np.ndarray) -> None:
        for part, start, end in zip(self.parts, self.starts, self.starts[1:], strict=False):
            part.ask_ahead(indices[(start <= indices) & (indices < end)] - start)

    def leaves(self) -> Iterator[ShardRows | TensorRows]:
        return (leaf for part in self.parts for leaf in part.leaves())
