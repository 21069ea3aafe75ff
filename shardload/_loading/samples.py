"""From stored fields to the columns of a batch, for both the Dataset and the DataLoader."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import torch

from shardload._loading.transfer import Transfer
from shardload._store.fields import Batch, Column, Field, Ragged
from shardload._store.manifest import Schema

#: One entry per sample: a tensor's first dimension, or a list.
Values: TypeAlias = torch.Tensor | list[Any]


class Samples:
    """What a sample is, given the fields that were selected. Safe in threads."""

    def __init__(self, schema: Schema, selection: Sequence[str]) -> None:
        #: The fields to read.
        self.fields = [schema.field(name) for name in selection]
        #: The name of each part of a sample.
        self.names = list(selection)
        #: Whether a sample is an image and its target, which transforms change together.
        self.paired = False
        #: Whether each part is one dense field as it is stored, and so can be cached on a GPU.
        self.plain = all(field.dense for field in self.fields)

    def assemble(self, batch: Batch, transfer: Transfer) -> list[Values]:
        """One column per name, on the transfer's device. `batch` may be overwritten or kept."""
        return [_values(field, batch[field.name], transfer) for field in self.fields]


def as_tensor(field: Field, array: np.ndarray, transfer: Transfer) -> torch.Tensor:
    """Dates become microseconds since 1970."""
    tensor = transfer.send(array.view(np.int64) if array.dtype.kind == "M" else array)
    return tensor.view(torch.bfloat16) if field.type == "bfloat16" else tensor


def _values(field: Field, column: Column, transfer: Transfer) -> Values:
    if not isinstance(column, Ragged):
        return as_tensor(field, column, transfer)
    if field.kind == "text":
        return column.strings()
    return cut(as_tensor(field, column.values, transfer), column.lengths.tolist())


def cut(values: Values, sizes: list[int]) -> list[Any]:
    """Consecutive pieces, without a copy."""
    if isinstance(values, torch.Tensor):
        # Unlike views, these pieces do not share a version counter, so writing to one does not
        # upset autograd about another. They never overlap, which is what makes it safe.
        return list(values.unsafe_split_with_sizes(sizes)) if sizes else []
    start = 0
    return [values[start : (start := start + size)] for size in sizes]
