"""Some rows of a table, their cells as spans of one buffer, and those cells as typed values.

Arrays cross between NumPy and Arrow as buffers here, because `pa.array`, `pa.scalar` and
`to_numpy` import pandas where it is installed, which costs a training rank over 30 MB.
"""

from __future__ import annotations

import re
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardload._convert.report import Report
from shardload._convert.tables.spelling import Missing, Reading, value_of
from shardload._store.fields import Column, Field, Ragged, offsets_of

NO_DATE = np.iinfo(np.int64).min
_NANOSECONDS = r":\d\d[.,]\d{6}(?P<digits>\d{1,3})"
_PLAIN = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"


@dataclass(frozen=True)
class Cells:
    """Cell i is `data[starts[i]:ends[i]]`, in UTF-8. The int32 spans ascend."""

    data: np.ndarray
    starts: np.ndarray
    ends: np.ndarray

    @staticmethod
    def of(texts: Sequence[str]) -> Cells:
        encoded = [text.encode(errors="replace") for text in texts]
        offsets = offsets_of([len(text) for text in encoded]).astype(np.int32)
        return Cells(np.frombuffer(b"".join(encoded) + b"\n", np.uint8), offsets[:-1], offsets[1:])

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, some: Any) -> Cells:
        return Cells(self.data, self.starts[some], self.ends[some])

    def text(self, number: int) -> str:
        return self.data[self.starts[number] : self.ends[number]].tobytes().decode(errors="replace")

    def texts(self) -> list[str]:
        return self.packed().to_pylist()

    def spaced(self, wanted: np.ndarray | None = None) -> pa.Array:
        """Strings in which cell i is item 2i. The gaps, and cells not `wanted`, are nulls."""
        offsets = np.empty(2 * len(self) + 1, np.int32)
        offsets[:-1:2], offsets[1::2] = self.starts, self.ends
        offsets[-1] = self.ends[-1] if len(self) else 0
        if wanted is None or wanted.all():
            valid, count = np.full(len(self) // 4 + 1, 0b01010101, np.uint8), len(self)
        else:
            valid = np.packbits(wanted.astype("<u2").view(np.uint8), bitorder="little")
            count = int(np.count_nonzero(wanted))
        buffers = [pa.py_buffer(buffer) for buffer in (valid, offsets, self.data)]
        return pa.Array.from_buffers(pa.string(), 2 * len(self), buffers, 2 * len(self) - count)

    def packed(self) -> pa.Array:
        return pc.drop_null(self.spaced())

    def ragged(self) -> Ragged:
        _, offsets, data = self.packed().buffers()
        bounds = np.frombuffer(offsets, np.int32, len(self) + 1).astype(np.int64)
        return Ragged(np.frombuffer(data or b"", np.uint8, bounds[-1]), bounds)

    def cast(
        self, kind: pa.DataType, dtype: Any, wanted: np.ndarray | None = None
    ) -> np.ndarray | None:
        """None unless Arrow can parse every wanted cell. The others' values are arbitrary."""
        try:
            return values_of(self.spaced(wanted).cast(kind), dtype)[::2]
        except pa.ArrowInvalid:
            return None

    def distinct(self) -> tuple[pa.Array, np.ndarray]:
        """The different strings, and each cell's place among them."""
        encoded = pc.dictionary_encode(self.spaced())
        return encoded.dictionary, values_of(encoded.indices, np.int32)[::2]

    def coded(self, known: pa.Array, wanted: np.ndarray) -> tuple[pa.Array, np.ndarray]:
        """`known` followed by the new strings, and each wanted cell's place among them."""
        if not wanted.any():
            return known, np.zeros(len(self), np.int32)
        encoded = pc.dictionary_encode(pa.chunked_array([known, self.spaced(wanted)])).chunks[-1]
        return encoded.dictionary, values_of(encoded.indices, np.int32)[::2]

    def matching(self, pattern: str) -> np.ndarray:
        return matching(self.spaced(), pattern)[::2]


def values_of(array: pa.Array, dtype: Any) -> np.ndarray:
    """A view of a flat array's values; those under nulls are arbitrary."""
    return np.frombuffer(array.buffers()[1] or b"", dtype, array.offset + len(array))[
        array.offset :
    ]


def flags_of(array: pa.Array) -> np.ndarray:
    return values_of(array.cast(pa.uint8()), bool)


def matching(strings: pa.Array, pattern: str) -> np.ndarray:
    return flags_of(pc.match_substring_regex(strings, pattern))


#: Which cells are numbers, and their values.
Parse = Callable[[Cells], tuple[np.ndarray, np.ndarray]]
_FEWEST_CELLS = 1 << 14
_TILE_CELLS = 1 << 15  # glibc gives larger temporaries back at once, and then faults them in again
_SLOT_BITS = 17
_MIX = np.uint64(0x9E3779B97F4A7C15)
_PAUSE = 32  # blocks, after the table was of little use
_own = threading.local()


def parse_with_lookup(cells: Cells, parse: Parse, way: Hashable) -> tuple[np.ndarray, np.ndarray]:
    """`parse(cells)`. Parsers that read any cell differently need different `way`s."""
    if len(cells) < _FEWEST_CELLS or len(cells.data) < 8:
        return parse(cells)
    if way not in vars(_own).setdefault("tables", {}):
        _own.tables[way] = _Lookup()
    return _own.tables[way].parsed(cells, parse)


class _Lookup:
    """Short numbers have few spellings, and looking one up takes half the time of parsing it.

    A cell of up to seven bytes fits into one word with its length. Each thread keeps a hash table
    from such words to what the parser made of them, so the values are the parser's own.
    """

    def __init__(self) -> None:
        # A slot has a key and a float's bits. All start as the cell "0".
        self._slots = np.zeros((1 << _SLOT_BITS, 2), np.uint64)
        self._slots[:, 0] = ord("0") << 56 | 1
        self._paused = self._failures = 0

    def parsed(self, cells: Cells, parse: Parse) -> tuple[np.ndarray, np.ndarray]:
        if self._paused:
            self._paused -= 1
            return parse(cells)
        usual, values = np.empty(len(cells), bool), np.empty(len(cells))
        for start in range(0, len(cells), _TILE_CELLS):
            keys = _keys(cells[tile := slice(start, start + _TILE_CELLS)])
            found = self._slots.take(_places(keys), axis=0, mode="clip")
            np.equal(found[:, 0], keys, out=usual[tile])
            values[tile] = found[:, 1].view(np.float64)
        if len(others := np.flatnonzero(~usual)):
            usual[others], values[others] = parse(unknown := cells[others])
            new = usual[others] & ((keys := _keys(unknown)) & 8 == 0)
            # As one item, so that where two cells take one slot, key and value are the same one's.
            entries = np.stack([keys[new], values[others[new]].view(np.uint64)], axis=1)
            self._slots.view("V16")[_places(keys[new])] = entries.view("V16")
        self._failures = self._failures + 1 if 2 * len(others) > len(cells) else 0
        self._paused = _PAUSE * (self._failures > 2)
        return usual, values


def _places(keys: np.ndarray) -> np.ndarray:
    places = keys * _MIX
    places >>= 64 - _SLOT_BITS
    return places.view(np.int64)


def _keys(cells: Cells) -> np.ndarray:
    """The cell's bytes at the top of a word, and its length at the bottom. Bit 3 is set where that
    does not work, and no key with it is kept."""
    last = len(cells.data) - 8
    words = np.ndarray(last + 1, "<u8", cells.data, strides=1)
    starts, lengths = cells.starts.astype(np.intp), (cells.ends - cells.starts).clip(0, 8)
    lengths, tail = lengths.astype(np.uint8), np.searchsorted(starts, last, side="right")
    starts[tail:], lengths[tail:] = last, 8
    keys = words[starts]
    keys <<= (8 - lengths) * 8
    keys |= lengths
    return keys


@dataclass
class Parsed:
    """Cells in row-major order: float64, or int64 microseconds. NaN or NaT where there is none."""

    values: np.ndarray
    absent: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))  # cell numbers
    misfits: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    markers: set[str] = field(default_factory=set)  # what was taken for missing unasked


class Block(ABC):
    """Columns are numbered as in the whole table, whatever their order in this block's file."""

    rows: int
    #: Each column's position in the file, or -1 if the file lacks it.
    positions: np.ndarray
    #: What the format met and passed over. The findings' kind is "note", "warning", or "guess" for
    #: a warning only if there are many. Their subject is a sentence with {count} and {place}.
    report: Report

    @abstractmethod
    def cells(self, column: int) -> Cells: ...

    @abstractmethod
    def parse(self, columns: np.ndarray, reading: Reading, missing: Missing) -> Parsed: ...

    @abstractmethod
    def only(self, rows: np.ndarray) -> Block: ...

    @abstractmethod
    def place(self, row: int) -> str: ...

    def parse_floats(self, columns: np.ndarray, reading: Reading, missing: Missing) -> Parsed:
        """The same, but the values may be float32 if that holds each exactly."""
        return self.parse(columns, reading, missing)

    def written_as_integers(self, column: int, rows: np.ndarray, reading: Reading) -> bool:
        cells = self.cells(column)
        cells = cells if len(rows) == self.rows else cells[rows]
        if (cells.ends - cells.starts <= 1).all():
            return True
        if cells.cast(pa.int64(), np.int64) is not None:
            return True
        return not cells.matching(rf"{re.escape(reading.decimal)}|\d[eEdD][-+\d]|(?i:inf)").any()

    def nanoseconds(self, column: int) -> np.ndarray:
        """What a column of dates has beyond the microseconds that `parse` gives."""
        cells, found = self.cells(column), np.zeros(self.rows, np.int64)
        long = (cells.ends - cells.starts).max(initial=0) >= len("1/1/24 0:00:00.0000001")
        if long and len(rows := np.flatnonzero(cells.matching(_NANOSECONDS))):
            digits = pc.extract_regex(cells[rows].packed(), _NANOSECONDS).field(0)
            found[rows] = values_of(pc.utf8_rpad(digits, 3, "0").cast(pa.int64()), np.int64)
        return found

    def array(self, column: int, field: Field) -> Column:
        raise NotImplementedError("only formats with typed columns hold arrays")


def parse_cells(cells: Cells, reading: Reading, missing: Missing) -> Parsed:
    """Arrow parses the usual spellings, and Python each different one of the others."""
    if reading.kind == "date":
        usual, values = _iso_dates(cells)
    elif reading.kind == "number" and not reading.unit:
        parse = partial(_plain_numbers, reading=reading)
        usual, values = parse_with_lookup(cells, parse, (reading.decimal, reading.padded))
    elif reading.kind == "bool" and len(cells.data) >= 4:
        usual, values = _plain_booleans(cells)
    else:
        usual, values = np.zeros(len(cells), bool), np.empty(len(cells))
    if usual.all() and not missing.texts:
        return Parsed(values)
    nothing = NO_DATE if reading.kind == "date" else np.nan
    values, rest = values.copy(), np.flatnonzero(~usual)
    strings, which = cells[rest].distinct()
    texts = strings.to_pylist()
    absent = np.array([missing.covers(text) for text in texts], bool)
    others = [None if gone else value_of(t, reading) for t, gone in zip(texts, absent, strict=True)]
    values[rest] = np.array([nothing if v is None else v for v in others], values.dtype)[which]
    unfit = np.array([value is None for value in others], bool) & ~absent
    markers = {text.strip() for text, gone in zip(texts, absent, strict=True) if gone}
    parsed = Parsed(values, rest[absent[which]], rest[unfit[which]], markers - missing.texts - {""})
    if reading.kind != "date":
        return without(parsed, np.array(missing.numbers))
    dates = [value_of(text, reading) for text in missing.texts]
    return without(parsed, np.array([date for date in dates if date is not None], np.int64))


def without(parsed: Parsed, sentinels: np.ndarray) -> Parsed:
    if len(sentinels):
        gone = np.flatnonzero(np.isin(parsed.values, sentinels))
        parsed.values[gone] = np.nan if parsed.values.dtype.kind == "f" else NO_DATE
        parsed.absent = np.concatenate([parsed.absent, gone])
    return parsed


def _plain_numbers(cells: Cells, reading: Reading) -> tuple[np.ndarray, np.ndarray]:
    """Which cells are written as programs write numbers, and a value for each cell that is."""
    data, lengths = cells.data, cells.ends - cells.starts
    if (lengths == 1).all():  # classes and flags
        digits = data.take(cells.starts) - np.uint8(ord("0"))
        return digits < 10, digits.astype(np.float64)
    if reading.decimal == ",":  # swap commas and points
        cells = Cells(data ^ ((data | 2) == ord(".")).view(np.uint8) * 2, cells.starts, cells.ends)
    # One failure spoils a whole cast, so what plainly would fail is set aside first.
    last = cells.data.take(cells.ends - 1, mode="clip") - np.uint8(ord("."))
    usual = (last <= ord("9") - ord(".")) & (lengths > 0) & ((last > 0) | (lengths > 1))
    if not reading.padded:
        long = np.flatnonzero((data.take(cells.starts, mode="clip") == ord("0")) & (lengths > 2))
        usual[long[data.take(cells.starts[long] + 1) - np.uint8(ord("0")) < 10]] = False
    values = cells.cast(pa.float64(), np.float64, usual)
    if values is None:
        usual &= cells.matching(_PLAIN)
        values = cells.cast(pa.float64(), np.float64, usual)
    assert values is not None
    return usual, values


def _plain_booleans(cells: Cells) -> tuple[np.ndarray, np.ndarray]:
    """True and false in any letter case, told by their last four bytes."""
    fours = np.ndarray(len(cells.data) - 3, "<u4", cells.data, strides=1)
    endings, lengths = fours[np.maximum(cells.ends - 4, 0)] | 0x20202020, cells.ends - cells.starts
    true = (endings == int.from_bytes(b"true", "little")) & (lengths == 4)
    false = (endings == int.from_bytes(b"alse", "little")) & (lengths == 5)
    usual = true | (false & (cells.data.take(cells.starts, mode="clip") | 0x20 == ord("f")))
    return usual, true.astype(np.float64)


def _iso_dates(cells: Cells) -> tuple[np.ndarray, np.ndarray]:
    usual = cells.ends - cells.starts >= len("2000-01-01")
    usual &= cells.data.take(cells.starts + 4, mode="clip") == ord("-")
    first = cells[np.flatnonzero(usual)[:1]]
    for zone in (None, "UTC"):
        if first.cast(pa.timestamp("us", zone), np.int64) is not None:
            values = cells.cast(pa.timestamp("us", zone), np.int64, usual)
            if values is not None:
                return usual, values
    return np.zeros(len(cells), bool), np.empty(len(cells), np.int64)
