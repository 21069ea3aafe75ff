"""Copying rows out of maps."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import TypeAlias

import numpy as np

from shardload._errors import StorageError
from shardload._store.fields import Field, Ragged, offsets_of
from shardload._store.maps import Maps
from shardload._store.shard import REMEDY

#: `take(table, index, out)` does `out[:] = table[index]` on 2-D uint8 arrays.
Take: TypeAlias = Callable[[np.ndarray, np.ndarray, np.ndarray], None]
Allocate: TypeAlias = Callable[[tuple[int, ...], np.dtype], np.ndarray]


def numpy_take(table: np.ndarray, index: np.ndarray, out: np.ndarray) -> None:
    out[:] = table[index]


def row_addresses(maps: Maps, field: Field, homes: np.ndarray, within: np.ndarray) -> np.ndarray:
    return maps.addresses[field.name][homes] + within * field.item_bytes


def copy_rows(maps: Maps, addresses: np.ndarray, out: np.ndarray, take: Take) -> None:
    """Copy rows from any number of shards, in order, with one call.

    The maps all lie in one address space, so we view that as a table in which a row starts at
    every byte, and index it by address. Only rows inside the maps are ever touched.
    """
    lowest, row_bytes = int(addresses.min()), out.shape[1]
    span = int(addresses.max()) - lowest + 1
    if span * row_bytes >= 1 << 62:  # more elements than an array can count
        for half in (slice(len(out) // 2), slice(len(out) // 2, None)):
            copy_rows(maps, addresses[half], out[half], take)
        return
    memory = {
        "version": 3,
        "typestr": "|u1",
        "data": (lowest, False),  # never written to, but torch warns of read-only arrays
        "shape": (span, row_bytes),
        "strides": (1, 1),
    }
    take(
        np.asarray(SimpleNamespace(__array_interface__=memory, maps=maps)), addresses - lowest, out
    )


def row_views(maps: Maps, field: Field, homes: np.ndarray, within: np.ndarray) -> list[np.ndarray]:
    slices = []
    for home, row in zip(homes.tolist(), within.tolist(), strict=True):
        column = maps.mapped[home].columns[field.name]
        assert isinstance(column, Ragged)
        start, stop = column.offsets[row : row + 2].tolist()
        if not 0 <= start <= stop <= len(column.values):
            raise StorageError(
                f"Shard {maps.mapped[home].path} is damaged: row {row} of field"
                f" {field.name!r} lies outside the file. {REMEDY}"
            )
        slices.append(column.values[start:stop])
    return slices


def joined(slices: list[np.ndarray], field: Field, allocate: Allocate) -> Ragged:
    offsets = offsets_of([len(part) for part in slices])
    values = allocate((int(offsets[-1]), *field.shape), field.dtype)
    if slices:
        np.concatenate(slices, out=values)
    return Ragged(values, offsets)
