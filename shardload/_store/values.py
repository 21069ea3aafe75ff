"""Rows' values out of the maps, whether their shards hold them in full or as codes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from operator import itemgetter, methodcaller
from typing import NoReturn

import numpy as np

from shardload._base.errors import StorageError
from shardload._store.copying import (
    Located,
    Take,
    copying_from,
    memory_as_table,
    row_addresses,
    row_views,
)
from shardload._store.fields import Field, as_arrow, as_bytes
from shardload._store.shard import DIVISOR, HALVES, PLACE, REMEDY, SERIES, SIZE, WIDTH, Maps

TILE_VALUES = 1 << 18
_USUAL_SHARE = 3 / 4  # of the rows, for their dictionary to be worth a pass of its own


@dataclass(frozen=True)
class Found:
    """Where rows of one field lie, in any number of shards and splits."""

    addresses: np.ndarray
    codings: np.ndarray | None  # for each row, its shard's entry in `Maps.codings`
    dtype: np.dtype
    maps: Sequence[Maps]

    @staticmethod
    def of(rows: Located, field: Field) -> Found:
        return Found(row_addresses(rows, field), rows.codings(field), field.dtype, [rows.maps])

    def __getitem__(self, some: np.ndarray | slice) -> Found:
        codings = None if self.codings is None else self.codings[some]
        return replace(self, addresses=self.addresses[some], codings=codings)


class Decoding:
    """The work on a tile of codes, in this thread. The values returned may be in `spare`."""

    def largest(self, codes: np.ndarray) -> int:
        return int(codes.max())

    def divided(self, numbers: np.ndarray, divisor: int, spare: np.ndarray) -> np.ndarray:
        spare[:] = numbers
        return np.divide(spare, divisor, out=spare) if divisor > 1 else spare

    def looked_up(self, codes: np.ndarray, bits: np.ndarray, spare: np.ndarray) -> np.ndarray:
        import pyarrow.compute as pc  # slow to import, but it takes twice as fast as NumPy

        values = pc.take(as_arrow(bits), as_arrow(codes.reshape(-1)), boundscheck=False)
        return np.frombuffer(values.buffers()[1], spare.dtype, codes.size).reshape(codes.shape)


def copy_values(found: Found, out: np.ndarray, take: Take) -> None:
    Copier(found, out.shape[1], take, Decoding()).fill(out)


@dataclass
class Copier:
    """Copies these rows' values into 2-D arrays, all at once or some at a time."""

    found: Found
    count: int  # of the values in a row
    take: Take
    decoding: Decoding
    tile_values: int = TILE_VALUES
    #: Gets each tile's values while they are still in the processor's cache, and fills the tile of
    #: the array. Only then may that have another type.
    finish: Callable[[np.ndarray, np.ndarray], None] | None = None

    def __post_init__(self) -> None:
        found, codings = self.found, self.found.codings
        self._alike = codings is None or _usual(codings).all()
        self._width = int(codings[0, WIDTH]) if codings is not None and self._alike else 0
        self._look_up = _LookUp(found, self.decoding) if self._width else None
        row_bytes = self.count * (self._width or found.dtype.itemsize)
        self._copy = copying_from(found.addresses, row_bytes, self.take, found.maps)

    def fill(self, out: np.ndarray, first: int = 0) -> None:
        """With the rows from `first` on."""
        found, look_up, finish = self.found, self._look_up, self.finish
        if not self._alike:
            return self._fill_by_coding(found[first : first + len(out)], out)
        tiles = max(1, round(out.size / self.tile_values)) if look_up or finish else 1
        shape = (step := -(-len(out) // tiles)), self.count
        codes = np.empty(shape, f"u{self._width}") if look_up else None
        spare = np.empty(shape, found.dtype) if finish and out.dtype != found.dtype else None
        for start in range(0, len(out), step):
            part = out[start : start + step]
            tile = slice(first + start, first + start + len(part))
            values = part if spare is None else spare[: len(part)]
            stored = values if codes is None else codes[: len(part)]
            self._copy(tile, stored.view(np.uint8))
            if look_up:
                values = look_up(stored, values, itemgetter((tile, None)))
            if finish:
                finish(values, part)
            elif values is not part:
                part[:] = values

    def _fill_by_coding(self, found: Found, out: np.ndarray) -> None:
        assert found.codings is not None
        usual = _usual(found.codings)
        stand_ins = np.where(usual, np.arange(len(out)), usual.argmax())
        replace(self, found=found[stand_ins]).fill(out)
        if not usual.all():
            replace(self, found=found[~usual]).fill(rest := out[~usual])
            out[~usual] = rest


def ragged_values(rows: Located, field: Field) -> np.ndarray:
    """The bytes of each row's values, in an array of objects."""
    views, codings = np.fromiter(row_views(rows, field), object), rows.codings(field)
    if codings is None:
        return views
    for width in (1, 2):
        if not len(some := np.flatnonzero(codings[:, WIDTH] == width)):
            continue
        counts = np.fromiter(map(len, views[some]), np.int64) // width
        if len(codes := np.concatenate(list(views[some])).view(f"u{width}")):
            look_up = _LookUp(Found(some, codings[some], field.dtype, [rows.maps]), Decoding())
            out = np.empty(len(codes), field.dtype)
            values = as_bytes(look_up(codes, out, methodcaller("repeat", counts)))
            ends = (counts.cumsum() * field.dtype.itemsize).tolist()
            views[some] = np.fromiter(map(values.__getitem__, map(slice, [0, *ends], ends)), object)
    return views


def _usual(codings: np.ndarray) -> np.ndarray:
    """Rows to read together: those with one series if they are most, else those of one width."""
    series, widths = codings[:, SERIES], codings[:, WIDTH]
    if (usual := series == series[0]).all():
        return usual
    usual = series == np.partition(series, len(series) // 2)[len(series) // 2]
    return usual if usual.mean() >= _USUAL_SHARE else widths == np.bincount(widths).argmax()


class _LookUp:
    """For rows with codes of one width. The dictionaries are read where they lie in the maps."""

    def __init__(self, found: Found, decoding: Decoding) -> None:
        codings = found.codings
        assert codings is not None
        if (codings[:, SERIES] == codings[0, SERIES]).all():
            codings = codings[codings[:, SIZE].argmax(), None]
        size, lowest = found.dtype.itemsize, int(codings[:, PLACE].min())
        self._maps, self._sizes, self._how = found.maps, codings[:, SIZE], decoding
        firsts, self._divisor = (codings[:, PLACE] - lowest) // size, int(codings[0, DIVISOR])
        count = int((firsts + self._sizes).max())
        self._firsts = firsts.astype(np.uint32) if count < 1 << 32 else firsts
        self._table = memory_as_table(lowest, count * size, 1, None)[:, 0].view(f"i{size}")
        self._halves = bool(codings[0, HALVES])

    def __call__(
        self, codes: np.ndarray, spare: np.ndarray, spread: Callable[[np.ndarray], np.ndarray]
    ) -> np.ndarray:
        """The values, which may be in `spare`. `spread` lays a number for each row over them."""
        if len(self._sizes) > 1:
            if (codes > spread((self._sizes - 1).astype(codes.dtype))).any():
                self._refuse()
            codes = codes + spread(self._firsts)
        elif self._halves:  # any bits are a number
            return self._how.divided(codes.view(np.float16), self._divisor, spare)
        elif self._how.largest(codes) >= self._sizes[0]:
            self._refuse()
        elif self._divisor:
            return self._how.divided(codes, self._divisor, spare)
        return self._how.looked_up(codes, self._table, spare)

    def _refuse(self) -> NoReturn:
        for maps in self._maps:
            for mapped in [*maps.mapped.values()]:
                mapped.check_codes()
        raise StorageError(f"A shard was overwritten while it was in use. {REMEDY}")
