"""Exact medians of more values than memory holds."""

from collections.abc import Callable, Iterable

import numpy as np

from shardload._store.statistics import Stats

_COUNTERS = 1 << 20
_TILE_VALUES = 1 << 17


def medians(scan: Callable[[], Iterable[np.ndarray]], groups: Stats, dtype: np.dtype) -> np.ndarray:
    """The lower median, as `torch.median` gives it, of each group of neighbouring columns.

    Floats are ordered as integers. Each scan counts a group's values into bins between two bounds,
    and the bin that holds the median becomes the next bounds, until those meet.
    """
    work = np.dtype(np.float32 if np.can_cast(dtype, np.float32) else np.float64)
    size, present = len(groups.count), groups.count > 0
    bin_bits = int(np.clip((_COUNTERS // size).bit_length() - 1, 4, 16))
    low, high = (_key(np.where(present, end, 0).astype(work)) for end in (groups.min, groups.max))
    wanted = (groups.count - 1) // 2  # how many values between the bounds lie below the median
    while (low < high).any():
        widths = (high - low).tolist()
        shift = np.array([max(0, width.bit_length() - bin_bits) for width in widths], low.dtype)
        counts = np.zeros(size << bin_bits, np.int64)
        for rows in scan():
            step = max(1, _TILE_VALUES // rows[0].size)
            for start in range(0, len(rows), step):
                tile = rows[start : start + step].astype(work, copy=False)
                _count(_key(tile.reshape(len(tile), size, -1)), low, high, shift, bin_bits, counts)
        running = np.cumsum(counts.reshape(size, -1), axis=1)
        chosen = np.where(present, (running <= wanted[:, None]).sum(axis=1), 0)
        wanted = wanted - np.where(chosen > 0, running[np.arange(size), chosen - 1], 0)
        low = low + (chosen.astype(low.dtype) << shift)
        high = low + np.minimum(high - low, (np.ones_like(low) << shift) - 1)
    return np.where(present, _value(low, work).astype(np.float64), np.nan)


def _count(
    keys: np.ndarray,
    low: np.ndarray,
    high: np.ndarray,
    shift: np.ndarray,
    bin_bits: int,
    counts: np.ndarray,
) -> None:
    keys -= low[:, None]  # what lies below wraps round, and so joins NaN beyond `high`
    inside = keys <= (high - low)[:, None]
    keys >>= shift[:, None]
    keys += (np.arange(len(low), dtype=keys.dtype) << bin_bits)[:, None]
    np.add.at(counts, np.compress(inside.ravel(), keys.ravel()).astype(np.intp), 1)


def _key(values: np.ndarray) -> np.ndarray:
    """Unsigned integers that sort as the floats do."""
    bits = (values + 0.0).view(f"i{values.itemsize}")  # adding 0.0 turns -0.0 into 0.0
    bits ^= (bits >> (8 * values.itemsize - 1)) | np.iinfo(bits.dtype).min
    return bits.view(f"u{values.itemsize}")


def _value(keys: np.ndarray, dtype: np.dtype) -> np.ndarray:
    bits = keys.view(f"i{dtype.itemsize}")
    return np.where(bits < 0, bits ^ np.iinfo(bits.dtype).min, ~bits).view(dtype)
