"""The quick way to read samples whose fields are all dense: straight into the batch's tensors."""

from functools import cache, partial

import numpy as np
import torch

from shardload._loading.dataset import Dataset
from shardload._loading.samples import Values, tensor_type
from shardload._loading.transfer import Transfer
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
    @cache  # even making a view hands over the GIL
    def spare(count: int) -> tuple[torch.Tensor, torch.Tensor]:
        rows = torch.empty_like(out[:count], dtype=stored)
        return rows, _as_table(rows)

    source, parts = torch.from_numpy(table), tiles(out)
    for part, some in zip(parts, torch.from_numpy(index).split(len(parts[0])), strict=True):
        rows, as_table = (part, _as_table(part)) if stored == out.dtype else spare(len(part))
        torch.index_select(source, 0, some, out=as_table)
        tilewise.apply(rows, part)


def _as_table(rows: torch.Tensor) -> torch.Tensor:
    """A view with each row's bytes."""
    return rows.view(len(rows), rows.shape[1:].numel()).view(torch.uint8)
