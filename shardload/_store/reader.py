"""Rows of a split, by number, copied out of the shards' maps."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property, partial
from typing import Any, TypeAlias, cast

import numpy as np

from shardload._base.errors import StorageError
from shardload._base.machine import usable_memory
from shardload._base.threads import out_of_turn
from shardload._store.copying import (
    Allocate,
    Located,
    Spans,
    Take,
    joined,
    numpy_take,
    row_addresses,
    row_spans,
)
from shardload._store.fields import Batch, Field, offsets_of
from shardload._store.folder import Folder, LocalFolder, read_manifest, superseded
from shardload._store.manifest import Manifest
from shardload._store.paging import Pager, ask_for
from shardload._store.shard import Maps
from shardload._store.supply import LocalShards, ShardFiles
from shardload._store.values import Found, copy_values, ragged_values

#: Puts some rows of one field into something that has just so many.
Fill: TypeAlias = Callable[[Located, Any], None]

MAP_AT_OPEN = 2048  # shards; with more, each is mapped when it is first read
MAX_MAPS = 16_384  # Linux gives a process 65,530
_LENGTHS_AT_ONCE = 1 << 18
_CELLS_PER_SHARD, _MOST_CELLS = 64, 1 << 16
_SWEEP_AFTER = 0.04  # of the split has been read cold
_SWEEP_RATE = 24  # bytes of whole shards for each byte of rows


def open_split(folder: Folder, split: str | None = None) -> SplitReader:
    """The split as it is now. Once mapped, it outlasts a new conversion of the folder."""
    while True:
        manifest = read_manifest(folder)
        reader = SplitReader(folder, manifest, manifest.choose_split(split, folder))
        try:
            reader.map_if_few()
        except StorageError:
            if not superseded(folder, manifest):
                raise
        else:
            return reader


def _shard_files(folder: Folder, manifest: Manifest, split: str) -> ShardFiles:
    if isinstance(folder, LocalFolder):
        return LocalShards(folder, manifest, split)
    from shardload._store.cache import RemoteShards
    from shardload._store.remote import RemoteFolder  # fsspec is slow to import

    return RemoteShards(cast(RemoteFolder, folder), manifest, split)


class SplitReader:
    """Safe in threads."""

    def __init__(self, folder: Folder, manifest: Manifest, split: str) -> None:
        self.folder, self.manifest, self.name = folder, manifest, split
        self.schema, self.split = manifest.schema, manifest.splits[split]
        self.starts = offsets_of([shard.rows for shard in self.split.shards])
        self._bytes = self.split.bytes
        self._full_bytes = self._bytes + self.split.saved
        #: For each field with codes, how many rows have them in each width.
        self.coded_rows: dict[str, Counter[int]] = {}
        for shard in self.split.shards:
            for coding in shard.codes:
                self.coded_rows.setdefault(coding.field, Counter())[coding.width] += shard.rows
        self._files = _shard_files(folder, manifest, split)
        self.remote = self._files.remote
        self._maps = self._new_maps()
        self._reads, self._reads_ahead = Pager(), Pager()
        self._cold_bytes = self._swept_shards = 0  # threads may miscount these, which is harmless

    def __len__(self) -> int:
        return int(self.starts[-1])

    def earlier(self) -> Iterator[SplitReader]:
        """The split as it was before each append, the latest first."""
        for extent in reversed(self.split.earlier):
            yield SplitReader(self.folder, self.manifest.as_it_was(self.name, extent), self.name)

    def read(
        self,
        fields: Sequence[Field],
        rows: np.ndarray,
        allocate: Allocate = np.empty,
        take: Take = numpy_take,
        cuts: np.ndarray | None = None,
    ) -> Batch:
        """These rows in this order, in new arrays. `rows` is int64, and within the split.

        `cuts` has a start and a stop for each row, if only those items of its lists are wanted.
        """
        dense = {f.name: allocate((len(rows), *f.shape), f.dtype) for f in fields if f.dense}
        ragged = {f.name: np.empty(len(rows), object) for f in fields if not f.dense}
        with self._reads.watching(len(rows) * self.stored_bytes(fields)):
            for some in self._fetched(fields, rows, cuts=cuts):
                for field in fields:
                    if field.dense:
                        out = dense[field.name].reshape(len(rows), -1)
                        _fill(some, out, partial(_copy, field, take))
                    else:
                        ragged[field.name][some.places] = ragged_values(some, field)
            return {
                f.name: dense[f.name] if f.dense else joined(list(ragged[f.name]), f, allocate)
                for f in fields
            }

    def in_place(self, field: Field, rows: np.ndarray, locked: bool = False) -> Spans:
        """A ragged field's rows, in memory by now. Those that are `locked` there need no look."""
        (starts, sizes), maps = np.empty((2, len(rows)), np.int64), []
        with self._reads.watching(len(rows) * self.row_bytes([field])):
            for some in self._fetched([field], rows):
                starts[some.places], sizes[some.places] = row_spans(some, field)
                maps.append(some.maps)
            spans = Spans(starts, sizes, self.shards_of(rows), maps)
            if not locked:
                spans.touch()
        return spans

    def read_into(
        self,
        outs: Sequence[Any],
        fields: Sequence[Field],
        rows: np.ndarray,
        fills: Sequence[Fill],
        length: int = 1,
    ) -> None:
        """Dense fields, each with its own `Fill` into its own `out`, which may be on a GPU.

        That takes `length` rows from each of these, which must lie in its shard.
        """
        with self._reads.watching(len(rows) * length * self.stored_bytes(fields)):
            for some in self._fetched(fields, rows, length):
                for out, fill in zip(outs, fills, strict=True):
                    _fill(some, out, fill)

    @property
    def keeps_maps(self) -> bool:
        """Whether a shard, once mapped, stays where it is."""
        return not self._files.evicts and len(self.split.shards) <= MAX_MAPS

    @contextmanager
    def located(self, fields: Sequence[Field], rows: np.ndarray) -> Iterator[Located]:
        """Rows of dense fields, to copy from within the block. Only if it `keeps_maps`."""
        with self._reads.watching(len(rows) * self.stored_bytes(fields)):
            (some,) = self._fetched(fields, rows)
            yield some

    def located_for_later(
        self, fields: Sequence[Field], rows: np.ndarray
    ) -> tuple[Located, Callable[[slice], AbstractContextManager[None]]]:
        """Likewise, with a block for copying some of them. A file may be cut until then."""
        (found,) = self._located(rows)
        numbers = _distinct(found.shards, len(self.split.shards))
        row_bytes = self.stored_bytes(fields)

        @contextmanager
        def copying(some: slice) -> Iterator[None]:
            found.maps.check_ids(numbers)
            with self._reads.watching((some.stop - some.start) * row_bytes):
                if self.is_cold:
                    own = Located(found.maps, some, found.shards[some], found.within[some])
                    _ask_for_rows(own, fields)
                yield

        return found, copying

    def lengths(self, field: Field, rows: np.ndarray) -> np.ndarray:
        """Of a ragged field's rows, in items, from their offsets alone."""
        lengths = np.empty(len(rows), np.int64)
        for start in range(0, len(rows), _LENGTHS_AT_ONCE):
            piece = slice(start, start + _LENGTHS_AT_ONCE)
            for some in self._located(rows[piece]):
                lengths[piece][some.places] = row_spans(some, field)[1] // some.item_bytes(field)
        return lengths

    @property
    def room(self) -> int:
        """How many bytes can stay at hand."""
        return self._files.room

    @property
    def is_cold(self) -> bool:
        """Whether the latest reads had to wait for the disk."""
        return self._reads.cold

    @property
    def wants_notice(self) -> bool:
        """Whether `ask_ahead` is worth its cost now."""
        return self.remote or self._reads.cold or self._reads_ahead.cold

    def ask_ahead(self, fields: Sequence[Field], rows: np.ndarray) -> None:
        """Start bringing in rows that will be read soon."""
        if self.remote:
            self._files.ask_ahead(_distinct(self.shards_of(rows), len(self.split.shards)))
            return
        with self._reads_ahead.watching():
            for some in self._located(rows):
                _ask_for_rows(some, fields)

    def background_tasks(self) -> list[Callable[[], None]]:
        """What should run during a pass, each in a thread, until it is stopped."""
        return self._files.background_tasks()

    def scan(self, fields: Sequence[Field], rows: np.ndarray | None = None) -> Iterator[Batch]:
        """These rows, or all, in order and a few megabytes at a time."""
        count = len(self) if rows is None else len(rows)
        step = min(max(1, (4 << 20) // self.row_bytes(fields)), 1 << 16)
        for start in range(0, count, step):
            some = np.arange(start, min(start + step, count))
            yield self.read(fields, some if rows is None else rows[some])

    def shards_of(self, rows: np.ndarray) -> np.ndarray:
        """The shard that holds each row."""
        shift, cells = self._cells
        found = cells.take(rows >> shift)
        unknown = np.flatnonzero(found < 0)
        found[unknown] = self.starts[1:].searchsorted(rows[unknown], "right")
        return found

    @cached_property
    def _cells(self) -> tuple[int, np.ndarray]:
        """The shard of each 2**shift rows, or -1 if they have several. Searching is far slower."""
        shift = (len(self) // min(_CELLS_PER_SHARD * len(self.starts), _MOST_CELLS)).bit_length()
        edges = np.arange((len(self) >> shift) + 2) << shift
        shards = self.starts[1:].searchsorted(edges, "right")
        return shift, np.where(shards[:-1] == shards[1:], shards[:-1], -1)

    def row_bytes(self, fields: Sequence[Field]) -> int:
        """A row's full size; with ragged fields, an upper estimate of the mean."""
        if all(field.dense for field in fields):
            return max(1, sum(field.item_bytes for field in fields))
        return max(1, self._full_bytes // max(1, len(self)))

    def stored_bytes(self, fields: Sequence[Field]) -> int:
        """Likewise, as the shards hold it."""
        if not all(field.dense for field in fields):
            return max(1, self._bytes // max(1, len(self)))
        saved = sum(
            rows * (field.item_bytes - width * math.prod(field.shape))
            for field in fields
            for width, rows in self.coded_rows.get(field.name, {}).items()
        )
        return self.row_bytes(fields) - saved // max(1, len(self))

    def map_if_few(self) -> None:
        if not self.remote and len(self.split.shards) <= MAP_AT_OPEN:
            self._maps.open(range(len(self.split.shards)))

    def check_files(self) -> None:
        """Raise if a mapped shard's file was removed or replaced, other than by a conversion."""
        maps = self._maps
        self._files.check_files(maps, list(maps.mapped)[:MAP_AT_OPEN])

    def checked_maps(self, numbers: Sequence[int]) -> Maps:
        """Maps of these shards, and perhaps others. Raise if one is damaged, cut or overwritten.

        Ask for at most `MAX_MAPS`. A split with no more than that always gives the same object,
        and its shards never move.
        """
        maps, count = self._maps, len(self.split.shards)
        if len(maps.mapped) < count and (missing := [n for n in numbers if n not in maps.mapped]):
            if count > MAX_MAPS and len(maps.mapped) + len(missing) > MAX_MAPS:
                maps = self._maps = self._new_maps()
            self._files.ask_ahead(missing[::-1])  # other threads start from the far end
            self._open(maps, numbers)
        maps.check_ids(numbers)
        if maps.unchecked and (unchecked := sorted(maps.unchecked.intersection(numbers))):
            with out_of_turn():
                self._files.checks.ensure({number: maps.mapped[number] for number in unchecked})
            maps.unchecked.difference_update(unchecked)
        return maps

    def check_again(self) -> None:
        """Compare each shard with its checksum when it is next read, even if it has passed before.

        For rows that are copied: damage would get a new checksum there, and could never be found.
        """
        self._files.checks.doubt_all()
        self._maps.unchecked.update(list(self._maps.mapped))

    def _sweep(self, maps: Maps, size: int) -> None:
        """Data that fits in RAM comes in sooner by whole shards, once much of it is wanted."""
        self._cold_bytes += size
        shards, total = self.split.shards, self._bytes
        due = int((self._cold_bytes / total - _SWEEP_AFTER) * _SWEEP_RATE * len(shards))
        if self._swept_shards < min(due, len(shards)) and 2 * total < usable_memory():
            first, self._swept_shards = self._swept_shards, due
            for mapped in filter(None, map(maps.mapped.get, range(first, due))):
                ask_for(np.array([mapped.bytes.ctypes.data]), mapped.bytes.size)

    def _new_maps(self) -> Maps:
        return Maps(self.split.shards, self.schema.fields, self._files.map)

    def _fetched(
        self, fields: Sequence[Field], rows: np.ndarray, length: int = 1, cuts: Any = None
    ) -> Iterator[Located]:
        for some in self._located(rows):
            some = some if cuts is None else some._replace(cuts=cuts[some.places])
            if self._reads.cold:
                _ask_for_rows(some, fields, length)
                self._sweep(some.maps, len(some.shards) * length * self.stored_bytes(fields))
            yield some

    def _located(self, rows: np.ndarray) -> Iterator[Located]:
        shards = self.shards_of(rows)
        within = rows - self.starts[shards]
        groups = self._one_at_a_time if self._files.evicts else self._many_at_a_time
        for maps, places in groups(shards):
            yield Located(maps, places, shards[places], within[places])

    def _many_at_a_time(self, shards: np.ndarray) -> Iterator[tuple[Maps, slice | np.ndarray]]:
        """Checked maps, each with the places in `shards` that it serves."""
        numbers = _distinct(shards, len(self.split.shards))
        for start in range(0, len(numbers), MAX_MAPS):
            some = numbers[start : start + MAX_MAPS]
            maps = self.checked_maps(some)
            if len(some) == len(numbers):
                yield maps, slice(None)
            else:
                yield maps, np.flatnonzero((shards >= some[0]) & (shards <= some[-1]))

    def _one_at_a_time(self, shards: np.ndarray) -> Iterator[tuple[Maps, slice | np.ndarray]]:
        """Likewise, with no map kept, since it would keep an evicted file's space."""
        numbers = _distinct(shards, len(self.split.shards))
        by_shard = np.argsort(shards, kind="stable")
        groups = np.split(by_shard, np.searchsorted(shards[by_shard], numbers[1:]))
        places = dict(zip(numbers, groups, strict=False))
        # The next read goes on with the shards that this one ends in, so those come in last.
        numbers.sort(key=lambda number: places[number][-1])
        for number in self._files.cheapest_first(numbers):
            maps = self._new_maps()
            self._open(maps, [number])
            yield maps, places[number]

    def _open(self, maps: Maps, numbers: Sequence[int]) -> None:
        try:
            maps.open(numbers)
        except StorageError as error:
            if superseded(self.folder, self.manifest):
                raise StorageError(
                    f"{self.folder} was converted again while it was being read. Open it again."
                ) from error
            raise


def _copy(field: Field, take: Take, rows: Located, out: np.ndarray) -> None:
    copy_values(Found.of(rows, field), out, take)


def _fill(rows: Located, out: Any, fill: Fill) -> None:
    fill(rows, part := out[rows.places])  # a view if that is all of them, else a copy
    if not isinstance(rows.places, slice):
        out[rows.places] = part


def _distinct(numbers: np.ndarray, bound: int) -> list[int]:
    """The different values below `bound`, ascending."""
    seen = np.zeros(bound, bool)
    seen[numbers] = True
    return np.flatnonzero(seen).tolist()


def _ask_for_rows(rows: Located, fields: Sequence[Field], length: int = 1) -> None:
    for field in fields:
        if field.dense:
            ask_for(row_addresses(rows, field), rows.item_bytes(field) * length)
            continue
        starts, sizes = row_spans(rows, field)
        if sizes.any():
            ask_for(starts[sizes > 0], sizes[sizes > 0])
