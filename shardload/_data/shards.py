"""Samples from shards: some rows of a split, and some of its fields."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from shardload._codecs.masks import class_masks, masks_of
from shardload._data import detection
from shardload._data.indices import check_range
from shardload._data.parts import Part, with_mask
from shardload._data.picks import Pick, Selection, name_of, resolved, stored_names
from shardload._data.source import Moved, Source, edges_within, identity_of
from shardload._data.values import Values, cut, in_pieces
from shardload._device.dense import read_dense, read_span, tensor_type
from shardload._device.transfer import Transfer
from shardload._nested import map_tensors
from shardload._store.fields import Field, Ragged
from shardload._store.statistics import Stats
from shardload._store.view import View
from shardload._turns import out_of_turn

_COST_FIELD = "cost"


class Shards(Source):
    takes_tensors = True

    def __init__(
        self, view: View, selection: Selection, readable: bool = True, keyed: bool = False
    ) -> None:
        self.view, self.reader, self.readable, self.keyed = view, view.reader, readable, keyed
        self.selection, schema = selection, view.reader.schema
        self._picks = {each.field.name: each for each in selection if isinstance(each, Pick)}
        names = [name for entry in selection for name in stored_names(entry)]
        names = list(dict.fromkeys(names)) if self._picks else names
        self._detection, self._has_target = schema.kind == "detection", False
        if self._detection:
            names, self._has_target = detection.selected(schema, names)
        self._selected = [schema.field(name) for name in names]
        #: The fields as they are delivered, also those that are made of columns.
        self.described = [*map(self.field, map(name_of, selection if self._picks else names))]
        #: Whether any of its fields has files to decode.
        self.photos = any(field.kind == "photo" for field in self._selected)
        #: Whether most of those are files that a GPU can decode.
        self.jpegs = self.photos and bool(schema.details.get("mostly_jpeg"))
        needed = ["orientation"] if self.photos else []
        needed += ["size" for field in self._selected if self._is_masks(field)]
        stored = [schema.field(name) for name in dict.fromkeys([*names, *needed])]
        #: Whether each part has one shape, and needs no decoding.
        self.dense = all(field.dense for field in self._selected)
        #: The stored fields to read.
        self.fields = self._selected if self.dense else stored
        self.row_bytes = self.reader.row_bytes(stored)
        self.parts = with_mask(
            [*map(self._part, self.described)], [*map(self._shape, self.described)]
        )
        if self._has_target:
            own = detection.of_each_object(self.reader, self._selected)
            target = detection.target_part(schema.details.get("keypoint_names", ()), own)
            self.parts = self.parts[0], target
        if keyed:
            self.parts = tuple(replace(part, key=part.name) for part in self.parts)

    def __reduce__(self) -> tuple[Any, ...]:
        return Shards, (self.view, self.selection, self.readable, self.keyed)

    def __len__(self) -> int:
        return len(self.view)

    @cached_property
    def identity(self) -> str:
        return identity_of(len(self), self.view.identity)

    @property
    def has_costs(self) -> bool:
        return self._detection and any(f.name == _COST_FIELD for f in self.reader.schema.fields)

    def field(self, name: str) -> Field:
        return self._picks[name].field if name in self._picks else self.reader.schema.field(name)

    def read(self, indices: np.ndarray, to: Transfer) -> list[Values]:
        if self._picks:
            return in_pieces(partial(self._picked, to=to), indices, self.row_bytes, to.device)
        return self._stored(indices, to)

    def read_few(self, indices: np.ndarray) -> list[Values]:
        """Onto the CPU, in the way that is quicker for a few rows."""
        return (self.read if self._picks else self._assembled)(indices, Transfer())

    def read_span(self, part: int, starts: Any, length: int, to: Transfer) -> Values:
        """From each start, `length` rows of a dense part. They must be stored in a row."""
        entry, numbers = self.selection[part], {f.name: n for n, f in enumerate(self.fields)}

        def stored(name: str, starts: Any) -> torch.Tensor:
            if resident := to.resident.get(self):
                return resident.read_span(numbers[name], starts, length)
            return read_span(self.view, self.fields[numbers[name]], starts, length, to)

        def picked(starts: Any) -> list[Values]:
            assert isinstance(entry, Pick)
            needed = {name: stored(name, starts) for name in {*stored_names(entry)}}
            return [entry.taken_from(needed, leading=2)]

        if isinstance(entry, str):
            return stored(entry, starts)
        return in_pieces(picked, starts, self.row_bytes * length, to.device)[0]

    def _picked(self, indices: np.ndarray, to: Transfer) -> list[Values]:
        names = (field.name for field in self._selected)
        stored: dict[str, Any] = dict(zip(names, self._stored(indices, to), strict=True))
        return [
            entry.taken_from(stored)
            if isinstance(entry, Pick)
            else map_tensors(torch.clone, stored[entry])
            if entry in self.selection[:number]
            else stored[entry]
            for number, entry in enumerate(self.selection)
        ]

    def _stored(self, indices: Any, to: Transfer) -> list[Values]:
        if resident := to.resident.get(self):
            if isinstance(indices, np.ndarray):  # tensors come from our own shuffle
                check_range(indices, 0, len(self))
            return [*resident.read(indices)]
        if isinstance(indices, torch.Tensor):  # the route has just been given up
            indices = indices.cpu().numpy()
        if self.dense:
            return [*read_dense(self.view, self.fields, indices, to)]
        return self._assembled(indices, to)

    def _assembled(self, indices: np.ndarray, to: Transfer) -> list[Values]:
        rows, on_gpu = self.view.rows_of(indices), to.device.type == "cuda"
        # A GPU's decoder makes its own copy of the files.
        files = [field for field in self.fields if field.kind == "photo" and on_gpu]
        others = [field for field in self.fields if field not in files]
        with out_of_turn(self.reader.wants_notice):  # it may have to wait
            batch: dict[str, Any] = {**self.reader.read(others, rows, to.allocate, to.take)}
            batch.update({field.name: self.reader.in_place(field, rows) for field in files})
        columns = [self._column(field, batch, to) for field in self._selected]
        for number, field in enumerate(self._selected):
            if field in self._selected[:number]:  # or a transform would change both
                columns[number] = map_tensors(torch.clone, columns[number])
        if not self._has_target:
            return columns
        names = [field.name for field in self._selected[1:]]
        return [columns[0], detection.as_targets(names, columns[1:])]

    def costs(self, indices: np.ndarray) -> np.ndarray:
        field = self.reader.schema.field(_COST_FIELD)
        return np.asarray(self.reader.read([field], self.view.rows_of(indices))[_COST_FIELD])

    def ask_ahead(self, indices: np.ndarray) -> None:
        self.reader.ask_ahead(self.fields, self.view.rows_of(indices))

    def earlier(self) -> Iterator[tuple[Source, Moved]]:
        rows = self.view.rows
        for reader in self.reader.earlier():
            kept = None if rows is None else np.flatnonzero(rows < len(reader))
            view = View(reader, None if rows is None else rows[kept])
            yield Shards(view, self.selection), None if kept is None else kept.take

    def shard_edges(self) -> np.ndarray | None:
        edges = self.reader.starts if self.reader.remote else None
        return edges if self.view.rows is None else edges_within(edges, self.view.rows)

    def subset(self, indices: np.ndarray) -> Shards:
        view = View(self.reader, self.view.rows_of(indices))
        return Shards(view, self.selection, self.readable, self.keyed)

    def with_fields(self, asked: Sequence[Any] | None, keyed: bool) -> Shards:
        selection = resolved(self.reader, self.selection, asked) if asked else self.selection
        return Shards(self.view, selection, self.readable, keyed)

    def covered(self, indices: np.ndarray | None) -> list[Source]:
        return [self if indices is None else self.subset(indices)]

    def stats(self, name: str) -> Stats:
        if not (pick := self._picks.get(name)):
            return self.view.stats(self.field(name))
        stored = map(self.reader.schema.field, {*stored_names(pick)})
        return pick.stats_from({field.name: self.view.stats(field) for field in stored})

    def counted_by(self, field: Field) -> Field:
        """The field whose lengths are this one's. Masks are stored as runs, not one by one."""
        return self.field(field.name.replace("masks", "labels")) if self._is_masks(field) else field

    def _part(self, field: Field) -> Part:
        role: Any = "picture" if field.kind in ("photo", "pixels") else "plain"
        if field.name in self.reader.schema.masks and self._selected[0].kind in ("photo", "pixels"):
            role = "mask"
        if not field.dense:
            return Part(field.name, role=role)
        names = stored_names(self._picks.get(field.name, field.name))
        stats = map(self.reader.split.stats.get, names)
        complete = all(each is not None and not each.missing.any() for each in stats)
        columns = tuple(field.columns or ())
        return Part(field.name, tensor_type(field), field.shape, role, complete, columns=columns)

    def _shape(self, field: Field) -> tuple[int, ...] | None:
        size = self.reader.schema.details.get("size") if field.kind == "photo" else None
        return (3, *size) if size else field.shape if field.dense else None

    def _is_masks(self, field: Field) -> bool:
        return self._detection and field.name in detection.MASK_FIELDS

    def _column(self, field: Field, batch: Any, to: Transfer) -> Values:
        column, schema = batch[field.name], self.reader.schema
        one_size = bool(schema.details.get("size"))
        if field.name in schema.masks:
            return class_masks(column, to, one_size)
        if field.kind == "photo":
            from shardload._codecs.photos import decode  # tables need no Pillow

            files = column if isinstance(column, list) else column.rows()
            images = decode(files, batch["orientation"].tolist(), to)
            return torch.stack(images) if one_size and images else images
        if self._is_masks(field):
            return masks_of(column, batch["size"], to)
        if self._has_target and field.name == "image_id":
            return column.tolist()  # as in torchvision's reference, and no wait for the GPU
        if not isinstance(column, Ragged):
            return _as_tensor(field, column, to)
        if field.kind == "text":
            return column.strings()
        return cut(_as_tensor(field, column.values, to), column.lengths.tolist())


def shards_in(source: Source) -> list[Shards]:
    return [leaf for leaf in source.leaves() if isinstance(leaf, Shards)]


def only_shards(source: Source) -> bool:
    return all(isinstance(leaf, Shards) for leaf in source.leaves())


def as_stored(source: Source) -> bool:
    """Whether each sample is one row of dense fields, byte for byte as a shard has it."""
    shapes = [part.shape for part in source.parts]
    return all(
        isinstance(leaf, Shards)
        and leaf.dense
        and leaf.described == leaf.fields
        and [field.shape for field in leaf.fields] == shapes
        for leaf in source.leaves()
    )


def read_few(source: Source, indices: np.ndarray) -> list[Values]:
    if isinstance(source, Shards):
        return source.read_few(indices)
    return source.read(indices, Transfer())


def with_leaves(source: Source, change: Callable[[Shards], Shards]) -> Source:
    if isinstance(source, Shards):
        return change(source)
    return source.rebuilt(partial(with_leaves, change=change))


def _as_tensor(field: Field, array: np.ndarray, to: Transfer) -> torch.Tensor:
    tensor = to.send(array.view(np.int64) if array.dtype.kind == "M" else array)
    return tensor.view(tensor_type(field)) if field.type == "bfloat16" else tensor
