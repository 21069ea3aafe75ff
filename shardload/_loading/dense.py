"""The quick way to read samples whose fields are all dense: straight into the batch's tensors."""

from functools import partial

import numpy as np
import torch

from shardload._loading.dataset import Dataset
from shardload._loading.samples import Values, tensor_type
from shardload._loading.transfer import CPU, Transfer
from shardload._store.copying import Take
from shardload.transforms._base import Tilewise, tiles


def read_dense(
    dataset: Dataset, indices: np.ndarray, transfer: Transfer, tilewise: Tilewise | None = None
) -> list[Values]:
    """On the CPU, `tilewise` changes the first field while it is still in the processor's cache."""
    view, fields = dataset._view, dataset._samples.fields
    columns: list[torch.Tensor] = []
    outs: list[torch.Tensor] = []
    takes: list[Take] = []
    for field in fields:
        shape, dtype = (len(indices), *field.shape), tensor_type(field)
        if tilewise and not columns:
            columns.append(transfer.empty(shape, tilewise.dtype))
            outs.append(columns[-1])
            takes.append(partial(_take_by_tile, tilewise, dtype))
        else:
            columns.append(transfer.empty(shape, dtype))
            outs.append(_as_table(columns[-1]))
            takes.append(transfer.take)
    view.reader.read_into(outs, fields, view.rows_of(indices), takes)
    return [column.to(transfer.device) for column in columns]


def _take_by_tile(
    tilewise: Tilewise, stored: torch.dtype, table: np.ndarray, index: np.ndarray, out: torch.Tensor
) -> None:
    source, parts = torch.from_numpy(table), tiles(out)
    spare = None if stored == out.dtype else torch.empty_like(parts[0], dtype=stored, device=CPU)
    for part, some in zip(parts, torch.from_numpy(index).split(len(parts[0])), strict=True):
        rows = part if spare is None else spare[: len(part)]
        torch.index_select(source, 0, some, out=_as_table(rows))
        tilewise.apply(rows, part)


def _as_table(rows: torch.Tensor) -> torch.Tensor:
    """A view with each row's bytes."""
    return rows.view(len(rows), rows.shape[1:].numel()).view(torch.uint8)
