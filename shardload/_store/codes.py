"""Turning values into one- or two-byte codes and their dictionary, without changing a bit."""

import mmap
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice, product
from typing import NamedTuple

import numpy as np
import xxhash

from shardload._store.fields import Field, as_arrow

MOST_CODES = 1 << 16
LEAST_BYTES = 1 << 18  # of a field in one shard
_LEAST_SAVED = 1 / 10  # of the shard
_MOST_LEFT = 3 / 4  # of the field
_SAMPLE, _TILE, _HASHED_TILE = 1 << 17, 1 << 16, 1 << 17  # values
_DIVISORS = 1, 10, 100, 1000, 10_000
_MOST_TRIES = 3  # of series that fit the first values
_MOST_HALVES = 3 + 2 * 2048  # NaN, both zeros, and the integers that float16 holds without a gap
_HALVES_FROM = 4 * MOST_CODES  # values, so that the dictionary takes at most a quarter as much
#: The series whose values are their codes over a divisor, and so need no look-up. Each has that
#: divisor, and whether its codes are the bits of a float16.
DIVIDED = {f"{x}/{divisor}": (divisor, x == "half") for x in ("n", "half") for divisor in _DIVISORS}


@dataclass(frozen=True)
class Coding:
    """How a shard holds a field, as the manifest says."""

    field: str
    width: int  # bytes in a code
    size: int  # values in the dictionary
    #: Of two dictionaries of one series, one begins with the other. So the longer serves for both.
    series: str


class Coded(NamedTuple):
    codes: np.ndarray
    dictionary: np.ndarray
    series: str


class _Way(NamedTuple):
    """To code some values. It is known to keep all their bits."""

    dictionary: np.ndarray
    series: str
    nbytes: int  # that it counts for: those of the codes and the dictionary
    codes: Callable[[], np.ndarray]  # may overwrite the values


def may_have_codes(field: Field) -> bool:
    return field.dtype.itemsize > 1 and field.dtype.kind != "M"


def coded(values: np.ndarray, shard_bytes: int) -> Coded | None:
    """None unless that saves much. The codes are flat, and may have overwritten the values."""
    most = min(values.nbytes * _MOST_LEFT, values.nbytes - shard_bytes * _LEAST_SAVED)
    if values.nbytes < LEAST_BYTES or values.size > most:
        return None
    values = values.reshape(-1)
    first = np.sort(_bits(values[:_SAMPLE]))
    seen = first[np.append(True, first[1:] != first[:-1])].view(values.dtype)
    least = values.size * (1 if len(seen) <= 256 else 2) + seen.nbytes
    if len(seen) > MOST_CODES or least > most:
        return None
    tries = (_in_series(values, *each) for each in islice(_series_for(seen), _MOST_TRIES))
    best = next(filter(None, tries), None)
    if not best or best.nbytes > min(most, 1.1 * least):
        listed = _listed(values, seen)
        if not best or (listed and min(most, 1.1 * listed.nbytes) < best.nbytes):
            best = listed
    if not best or best.nbytes > most:
        return None
    return Coded(best.codes(), best.dictionary, best.series)


def _bits(values: np.ndarray) -> np.ndarray:
    return values.view(f"u{values.itemsize}")


def _series_for(seen: np.ndarray) -> Iterator[tuple[int, bool]]:
    floats = seen.dtype.kind == "f" and seen.itemsize > 2
    kinds = product(_DIVISORS, (False, True)) if floats else [(1, False)] * (seen.itemsize > 2)
    return (kind for kind in kinds if _in_series(seen, *kind))


def _in_series(values: np.ndarray, divisor: int, signed: bool) -> _Way | None:
    """0, 1, 2, ... or NaN, 0, -0, 1, -1, ..., each over the divisor. Shards then share it."""
    dictionary, floats = np.arange(MOST_CODES).astype(values.dtype), values.dtype.kind == "f"
    if signed:
        pairs = np.stack([dictionary, -dictionary], 1).reshape(-1)
        dictionary = np.insert(pairs[: MOST_CODES - 1], 0, np.nan)
    if floats:
        dictionary /= divisor

    def codes_of(tile: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):  # what has no code gets a wrong one, and that shows below
            steps = np.rint(tile * divisor) if floats else tile
            own = (np.fmax(2 * np.abs(steps) + 1, 0) if signed else steps).astype(np.uint16)
        return own + np.signbit(tile) if signed else own

    size = 0
    for start in range(0, len(values), _TILE):
        own = codes_of(tile := values[start : start + _TILE])
        if (_bits(dictionary).take(own, mode="clip") != _bits(tile)).any():
            return None
        size = max(size, int(own.max()) + 1)
    way = _in_place(values, dictionary[:size], f"{'+-' * signed}n/{divisor}", codes_of)
    if not (signed and 256 < size <= _MOST_HALVES and len(values) >= _HALVES_FROM):
        return way
    # A CPU converts float16 far sooner than it looks codes up, which is worth a longer dictionary.
    bits = _bits(np.rint(way.dictionary * divisor).astype(np.float16))
    with np.errstate(invalid="ignore"):
        halves = np.arange(bits.max() + 1, dtype=np.uint16).view(np.float16)
        dictionary = halves.astype(values.dtype) / divisor
    longer = _in_place(values, dictionary, f"half/{divisor}", lambda x: bits.take(codes_of(x)))
    return longer._replace(nbytes=way.nbytes)


def _in_place(
    values: np.ndarray,
    dictionary: np.ndarray,
    series: str,
    codes_of: Callable[[np.ndarray], np.ndarray],
) -> _Way:
    """Working the codes out again costs little, and a thread then holds no more than its shard."""
    codes = values.view(np.uint8 if len(dictionary) <= 256 else np.uint16)[: len(values)]

    def written() -> np.ndarray:
        for start in range(0, len(values), _TILE):
            codes[start : start + _TILE] = codes_of(values[start : start + _TILE])
        return codes

    return _Way(dictionary, series, codes.nbytes + dictionary.nbytes, written)


def _listed(values: np.ndarray, seen: np.ndarray) -> _Way | None:
    """Any values, in the order in which they turn up after those seen."""
    codes, known = _room(len(values), np.uint8), _bits(seen)
    for start in range(0, len(values), _HASHED_TILE):
        tile = _bits(values[start : start + _HASHED_TILE])
        found = as_arrow(np.concatenate([known, tile])).dictionary_encode()
        if (size := len(found.dictionary)) > MOST_CODES:
            return None
        indices = np.frombuffer(found.indices.buffers()[1], np.int32, len(found))
        codes = _put(codes, start, indices[len(known) :])
        known = np.frombuffer(found.dictionary.buffers()[1], known.dtype, size)
    series = xxhash.xxh3_64_hexdigest(known.data)
    return _Way(known.view(values.dtype), series, codes.nbytes + known.nbytes, lambda: codes)


def _put(codes: np.ndarray, start: int, more: np.ndarray) -> np.ndarray:
    """The codes with these, in two bytes once one will not do."""
    if codes.itemsize == 1 and more.max() > 255:
        codes, narrow = _room(len(codes), np.uint16), codes
        codes[:start] = narrow[:start]
    codes[start : start + len(more)] = more
    return codes


def _room(count: int, kind: type[np.unsignedinteger]) -> np.ndarray:
    """Straight from the system. The allocators would hold on to several times as much."""
    return np.frombuffer(mmap.mmap(-1, count * kind(0).itemsize, access=mmap.ACCESS_COPY), kind)
