"""From stored fields to the columns of a batch, for both the Dataset and the DataLoader."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import torch

from shardload._loading.detection import masks_of
from shardload._loading.transfer import Transfer
from shardload._nested import map_tensors
from shardload._store.fields import Batch, Column, Field, Ragged
from shardload._store.manifest import Schema

#: One entry per sample: a tensor's first dimension, or a list.
Values: TypeAlias = torch.Tensor | list[Any]


class Samples:
    """What a sample is, given the fields that were selected. Safe in threads."""

    def __init__(self, schema: Schema, selection: Sequence[str]) -> None:
        self._detection = schema.kind == "detection"
        if self._detection and "target" in selection:
            selection = [*(name for name in selection if name != "target"), *schema.default[1:]]
        #: Whether a sample is an image and its target, which transforms change together.
        self.paired = self._detection and "image" in selection and len(set(selection)) > 1
        if self.paired:
            selection = list(dict.fromkeys(["image", *selection]))
        self._selected = [schema.field(name) for name in selection]
        needed = ["orientation" for field in self._selected if field.kind == "photo"]
        needed += ["size" for field in self._selected if self._is_masks(field)]
        #: The fields to read.
        self.fields = [schema.field(name) for name in dict.fromkeys([*selection, *needed])]
        #: The name of each part of a sample.
        self.names = ["image", "target"] if self.paired else list(selection)
        #: Whether each part is one dense field as it is stored, and so can be cached on a GPU.
        self.plain = all(field.dense for field in self.fields) and len(self.fields) == len(
            selection
        )
        #: The height and width that all photos share, if they do. They are then stacked.
        self.photo_size = schema.details.get("size") if schema.kind == "images" else None
        #: Whether most of the work is decoding that a GPU can do.
        self.jpegs = "orientation" in needed and bool(schema.details.get("mostly_jpeg"))
        self.keypoint_names = [names for names in schema.details.get("keypoint_names", ()) if names]

    def assemble(self, batch: Batch, transfer: Transfer) -> list[Values]:
        """One column per name, on the transfer's device. `batch` may be overwritten or kept."""
        columns = [self._column(field, batch, transfer) for field in self._selected]
        for number, field in enumerate(self._selected):
            if any(
                field is other for other in self._selected[:number]
            ):  # or transforms change both
                columns[number] = map_tensors(torch.clone, columns[number])
        if not self.paired:
            return columns
        keys = [field.name for field in self._selected[1:]]
        rows = zip(*columns[1:], strict=True)
        return [columns[0], [dict(zip(keys, row, strict=True)) for row in rows]]

    def _is_masks(self, field: Field) -> bool:
        return self._detection and field.name in ("masks", "crowd_masks")

    def _column(self, field: Field, batch: Any, transfer: Transfer) -> Values:
        column = batch[field.name]
        if field.kind == "photo":
            from shardload._loading.decode import decode  # tables need no Pillow

            images = decode(column.rows(), batch["orientation"].tolist(), transfer)
            return torch.stack(images) if self.photo_size and images else images
        if self._is_masks(field):
            return masks_of(column, batch["size"], transfer)
        if self.paired and field.name == "image_id":
            return column.tolist()  # as in torchvision's reference, and no wait for the GPU
        return _values(field, column, transfer)


def tensor_type(field: Field) -> torch.dtype:
    """Dates become microseconds since 1970."""
    return torch.int64 if field.dtype.kind == "M" else getattr(torch, field.type)


def as_tensor(field: Field, array: np.ndarray, transfer: Transfer) -> torch.Tensor:
    tensor = transfer.send(array.view(np.int64) if array.dtype.kind == "M" else array)
    return tensor.view(tensor_type(field)) if field.type == "bfloat16" else tensor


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
