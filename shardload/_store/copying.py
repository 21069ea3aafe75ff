"""Copying rows out of maps."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from shardload._base.errors import StorageError
from shardload._store.fields import Field, Ragged, as_bytes, offsets_of
from shardload._store.shard import REMEDY, WIDTH, Maps

#: `take(table, index, out)` does `out[:] = table[index]` from a 2-D uint8 table. `out` is anything
#: with a row for each index that this `take` can fill.
Take: TypeAlias = Callable[[np.ndarray, np.ndarray, Any], None]
Allocate: TypeAlias = Callable[[tuple[int, ...], np.dtype], np.ndarray]
PAGE = 4096  # or a part of one. If any byte of it is mapped, all of it can be read
_SHORT_ROW_BYTES = 1 << 14


class Located(NamedTuple):
    """Some or all of the rows that are being read."""

    maps: Maps
    places: slice | np.ndarray  # among those rows
    shards: np.ndarray  # the number of each one's shard
    within: np.ndarray  # and its row there
    cuts: np.ndarray | None = None  # for each, where the wanted items of its lists start and stop

    def codings(self, field: Field) -> np.ndarray | None:
        """Of each one's shard. None if no mapped shard holds the field as codes."""
        codings = self.maps.codings.get(field.name)
        return None if codings is None else codings.take(self.shards, 0)

    def item_bytes(self, field: Field) -> np.ndarray | int:
        """As `Field.item_bytes`, in each one's shard."""
        if (codings := self.maps.codings.get(field.name)) is None:
            return field.item_bytes
        widths = codings[self.shards, WIDTH]
        return np.where(widths, widths * math.prod(field.shape), field.item_bytes)


def numpy_take(table: np.ndarray, index: np.ndarray, out: np.ndarray) -> None:
    out[:] = table[index]


def row_addresses(rows: Located, field: Field) -> np.ndarray:
    return rows.maps.addresses[field.name][rows.shards] + rows.within * rows.item_bytes(field)


def copy_by_address(
    addresses: np.ndarray, row_bytes: int, out: Any, take: Take, maps: object = None
) -> None:
    """Copy rows from any number of shards, in order, with one call."""
    copying_from(addresses, row_bytes, take, maps)(slice(None), out)


def copying_from(
    addresses: np.ndarray, row_bytes: int, take: Take, maps: object
) -> Callable[[slice, Any], None]:
    """Likewise, with a call for each slice of those rows."""

    def by_halves(some: slice, out: Any) -> None:
        for half in (slice(len(out) // 2), slice(len(out) // 2, None)):
            if len(own := addresses[some][half]):
                copy_by_address(own, row_bytes, out[half], take, maps)

    lowest = int(addresses.min())
    span = int(addresses.max()) - lowest + 1
    if span * row_bytes >= 1 << 62:  # more elements than an array can count
        return by_halves
    table, index = memory_as_table(lowest, span, row_bytes, maps), addresses - lowest
    return lambda some, out: take(table, index[some], out)


def memory_as_table(lowest: int, span: int, row_bytes: int, keep: object) -> np.ndarray:
    """A uint8 table of `span` rows, in which row i is the `row_bytes` at address `lowest + i`.

    Maps all lie in one address space, so one indexing of this table copies rows out of any number
    of shards, where a call for each shard would cost more the more there are. The gaps between
    maps are in the table too, and touching one is a segfault: only ever index it, never print or
    copy it. The table keeps `keep` alive, which should own the maps.
    """
    memory = {
        "version": 3,
        "typestr": "|u1",
        "data": (lowest, False),  # never written to, but torch warns of read-only arrays
        "shape": (span, row_bytes),
        "strides": (1, 1),
    }
    return np.asarray(SimpleNamespace(__array_interface__=memory, keep=keep))


def row_spans(rows: Located, field: Field) -> tuple[np.ndarray, np.ndarray]:
    """For a ragged field, each row's address and number of bytes."""
    offsets, values, items = rows.maps.ragged[field.name][rows.shards].T
    bounds = np.empty((len(offsets), 2), np.int64)
    copy_by_address(offsets + 8 * rows.within, 16, bounds.view(np.uint8), numpy_take)
    starts, stops = bounds.T
    if (wrong := (starts < 0) | (starts > stops) | (stops > items)).any():
        shard, row = rows.shards[wrong][0], rows.within[wrong][0]
        raise StorageError(
            f"Shard {rows.maps.mapped[shard].path} is damaged: row {row} of field"
            f" {field.name!r} lies outside the file. {REMEDY}"
        )
    if rows.cuts is not None:
        starts, stops = np.minimum(starts + rows.cuts.T, stops)
    size = rows.item_bytes(field)
    return values + starts * size, (stops - starts) * size


def row_views(rows: Located, field: Field) -> list[np.ndarray]:
    """The stored bytes of each row of a ragged field. They keep its map alive."""
    return Spans(*row_spans(rows, field), rows.shards, rows.maps).views()


@dataclass(frozen=True)
class Spans:
    """The bytes of a ragged field's rows, where they lie in the maps. Never write to them."""

    starts: np.ndarray
    sizes: np.ndarray
    shards: np.ndarray
    keep: object  # the maps

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, some: np.ndarray | slice) -> "Spans":
        return Spans(self.starts[some], self.sizes[some], self.shards[some], self.keep)

    def views(self) -> list[np.ndarray]:
        if not len(self):
            return []
        starts = self.starts - (lowest := int(self.starts.min()))
        stops = starts + self.sizes
        memory = memory_as_table(lowest, int(stops.max()), 1, self.keep)[:, 0]
        return [*map(memory.__getitem__, map(slice, starts.tolist(), stops.tolist()))]

    def pages(self) -> tuple[np.ndarray, np.ndarray]:
        """The addresses of each row's pages in turn, and where each row's begin among them."""
        lowest = self.starts // PAGE
        counts = (-(-(self.starts + self.sizes) // PAGE) - lowest) * (self.sizes > 0)
        firsts = offsets_of(counts)
        return (np.repeat(lowest - firsts[:-1], counts) + np.arange(firsts[-1])) * PAGE, firsts

    def touch(self) -> None:
        """So that whoever reads them next does not wait."""
        if len(pages := self.pages()[0]):
            copy_by_address(pages, 1, np.empty((len(pages), 1), np.uint8), numpy_take)


def joined(views: list[np.ndarray], field: Field, allocate: Allocate) -> Ragged:
    offsets = offsets_of([*map(len, views)]) // field.item_bytes
    values = allocate((int(offsets[-1]), *field.shape), field.dtype)
    if values.nbytes > _SHORT_ROW_BYTES * len(views):
        np.concatenate(views, out=as_bytes(values))
    elif values.size:  # NumPy would hand over the GIL for each row
        as_bytes(values)[:] = np.frombuffer(b"".join(views), np.uint8)  # type: ignore[arg-type]
    return Ragged(values, offsets)
