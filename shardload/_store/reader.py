"""Rows of a split, by number, copied out of the shards' maps."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from types import SimpleNamespace
from typing import TypeAlias

import numpy as np

from shardload._errors import StorageError
from shardload._store.fields import Batch, Field, Ragged, as_bytes, offsets_of
from shardload._store.folder import Folder, LocalFolder, read_manifest
from shardload._store.manifest import Manifest
from shardload._store.maps import Maps
from shardload._store.shard import REMEDY

#: `take(table, index, out)` does `out[:] = table[index]` on 2-D uint8 arrays.
Take: TypeAlias = Callable[[np.ndarray, np.ndarray, np.ndarray], None]
Allocate: TypeAlias = Callable[[tuple[int, ...], np.dtype], np.ndarray]

MAP_AT_OPEN = 2048  # shards; with more, each is mapped when it is first read
MAX_MAPS = 16_384  # Linux gives a process 65,530


def numpy_take(table: np.ndarray, index: np.ndarray, out: np.ndarray) -> None:
    out[:] = table[index]


def open_split(folder: Folder, split: str | None = None) -> SplitReader:
    """The split as it is now. Once mapped, it outlasts a new conversion of the folder."""
    while True:
        manifest = read_manifest(folder)
        reader = SplitReader(folder, manifest, manifest.choose_split(split, folder))
        try:
            reader.map_if_few()
        except StorageError:
            if not reader.superseded():
                raise
        else:
            return reader


class SplitReader:
    """Safe in threads."""

    def __init__(self, folder: Folder, manifest: Manifest, split: str) -> None:
        self.folder, self.manifest, self.name = folder, manifest, split
        self.schema, self.split = manifest.schema, manifest.splits[split]
        self.starts = offsets_of([shard.rows for shard in self.split.shards])
        self._maps = self._new_maps()

    def __len__(self) -> int:
        return int(self.starts[-1])

    def read(
        self,
        fields: Sequence[Field],
        rows: np.ndarray,
        allocate: Allocate = np.empty,
        take: Take = numpy_take,
    ) -> Batch:
        """These rows in this order, in new arrays. `rows` is int64, and within the split."""
        dense = {f.name: allocate((len(rows), *f.shape), f.dtype) for f in fields if f.dense}
        ragged: dict[str, list[np.ndarray]] = {f.name: [] for f in fields if not f.dense}
        homes = self.homes(rows)
        within = rows - self.starts[homes]
        order = []
        for maps, some in self._mapped_groups(homes):
            order.append(some)
            for field in fields:
                if not field.dense:
                    ragged[field.name] += _slices(maps, field, homes[some], within[some])
                    continue
                out = as_bytes(dense[field.name]).reshape(len(rows), field.item_bytes)
                if isinstance(some, slice):
                    _gather(maps, field, homes, within, out, take)
                else:
                    part = np.empty((len(some), field.item_bytes), np.uint8)
                    _gather(maps, field, homes[some], within[some], part, take)
                    out[some] = part
        batch: Batch = {}
        for field in fields:
            if field.dense:
                batch[field.name] = dense[field.name]
                continue
            slices = ragged[field.name]
            if order and not isinstance(order[0], slice):
                slices = [slices[i] for i in np.argsort(np.concatenate(order))]  # type: ignore[arg-type]
            batch[field.name] = _joined(slices, field, allocate)
        return batch

    def scan(self, fields: Sequence[Field], rows: np.ndarray | None = None) -> Iterator[Batch]:
        """These rows, or all, in order and a few megabytes at a time."""
        count = len(self) if rows is None else len(rows)
        step = min(max(1, (4 << 20) // self.row_bytes(fields)), 1 << 16)
        for start in range(0, count, step):
            some = np.arange(start, min(start + step, count))
            yield self.read(fields, some if rows is None else rows[some])

    def homes(self, rows: np.ndarray) -> np.ndarray:
        """The shard that holds each row."""
        return np.searchsorted(self.starts[1:], rows, side="right")

    def row_bytes(self, fields: Sequence[Field]) -> int:
        """A row's size; with ragged fields, an upper estimate of the mean."""
        if all(field.dense for field in fields):
            return max(1, sum(field.item_bytes for field in fields))
        return max(1, self.split.bytes // max(1, len(self)))

    def map_if_few(self) -> None:
        if len(self.split.shards) <= MAP_AT_OPEN:
            self._maps.open(range(len(self.split.shards)))

    def check_files(self) -> None:
        """Raise if a mapped shard's file was removed or replaced, other than by a conversion."""
        try:
            self._maps.check_files(list(self._maps.mapped)[:MAP_AT_OPEN])
        except StorageError:
            if not self.superseded():
                raise

    def superseded(self) -> bool:
        with suppress(StorageError):
            return read_manifest(self.folder).files() != self.manifest.files()
        return False

    def _new_maps(self) -> Maps:
        assert isinstance(self.folder, LocalFolder)
        return Maps(self.folder.path, self.split.shards, self.schema.fields)

    def _mapped_groups(self, homes: np.ndarray) -> Iterator[tuple[Maps, slice | np.ndarray]]:
        """Checked maps, each with the places in `homes` that it serves."""
        numbers = distinct(homes, len(self.split.shards))
        for start in range(0, len(numbers), MAX_MAPS):
            some, maps = numbers[start : start + MAX_MAPS], self._maps
            if missing := [number for number in some if number not in maps.mapped]:
                if len(maps.mapped) + len(missing) > MAX_MAPS:
                    maps = self._maps = self._new_maps()
                self._open(maps, some)
            maps.check_seals(some)
            if len(some) == len(numbers):
                yield maps, slice(None)
            else:
                yield maps, np.flatnonzero((homes >= some[0]) & (homes <= some[-1]))

    def _open(self, maps: Maps, numbers: Sequence[int]) -> None:
        try:
            maps.open(numbers)
        except StorageError as error:
            if self.superseded():
                raise StorageError(
                    f"{self.folder} was converted again while it was being read. Open it again."
                ) from error
            raise


def distinct(numbers: np.ndarray, bound: int) -> list[int]:
    """The different values below `bound`, ascending."""
    seen = np.zeros(bound, bool)
    seen[numbers] = True
    return np.flatnonzero(seen).tolist()


def _gather(
    maps: Maps, field: Field, homes: np.ndarray, within: np.ndarray, out: np.ndarray, take: Take
) -> None:
    """Copy rows from any number of shards, in order, with one call.

    The maps all lie in one address space, so we view that as a table in which a row starts at
    every byte, and index it by address. Only rows inside the maps are ever touched.
    """
    addresses = maps.addresses[field.name][homes] + within * field.item_bytes
    lowest = int(addresses.min())
    span = int(addresses.max()) - lowest + 1
    if span * field.item_bytes >= 1 << 62:  # more elements than an array can count
        half = len(homes) // 2
        for part in (slice(half), slice(half, None)):
            _gather(maps, field, homes[part], within[part], out[part], take)
        return
    memory = {
        "version": 3,
        "typestr": "|u1",
        "data": (lowest, False),  # never written to, but torch warns of read-only arrays
        "shape": (span, field.item_bytes),
        "strides": (1, 1),
    }
    addresses -= lowest
    take(np.asarray(SimpleNamespace(__array_interface__=memory, maps=maps)), addresses, out)


def _slices(maps: Maps, field: Field, homes: np.ndarray, within: np.ndarray) -> list[np.ndarray]:
    slices = []
    for home, row in zip(homes.tolist(), within.tolist(), strict=True):
        column = maps.mapped[home].columns[field.name]
        assert isinstance(column, Ragged)
        start, stop = column.offsets[row : row + 2].tolist()
        if not 0 <= start <= stop <= len(column.values):
            raise StorageError(
                f"Shard {maps.folder / maps.shards[home].file} is damaged: row {row} of field"
                f" {field.name!r} lies outside the file. {REMEDY}"
            )
        slices.append(column.values[start:stop])
    return slices


def _joined(slices: list[np.ndarray], field: Field, allocate: Allocate) -> Ragged:
    offsets = offsets_of([len(part) for part in slices])
    values = allocate((int(offsets[-1]), *field.shape), field.dtype)
    if slices:
        np.concatenate(slices, out=values)
    return Ragged(values, offsets)
