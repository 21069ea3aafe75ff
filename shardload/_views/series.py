"""The series of rows within which windows slide, each in the order of its times."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from shardload._base.errors import UsageError
from shardload._base.text import listing, plural
from shardload._views.groups import Grouping
from shardload._views.measures import column_of
from shardload._views.source import Source
from shardload._views.times import (
    AS_THEY_STAND,
    calendar_columns,
    clock_column,
    date_columns,
    has_finer_times,
    numbered_dates,
    short_dates,
    times_in,
    written_dates,
)


@dataclass(frozen=True, eq=False)
class Series:
    firsts: np.ndarray
    lengths: np.ndarray
    #: Unless the rows stand so: sorted by series and time. `firsts` then count in this.
    order: np.ndarray | None = None
    by: Grouping | None = None
    time: Any = None  # as it was given
    sorted_by: tuple[str, ...] = ()  # the columns of time, if they have moved any row
    left_out: str = ""  # a warning, if any are too short


def series_in(source: Source, by: Grouping | None, time: Any, reach: int) -> Series:
    """In order of first appearance, without those that are shorter than `reach`."""
    codes, names = (None, []) if by is None else by.numbered(source)
    lengths = np.array([len(source)]) if codes is None else np.bincount(codes, minlength=1)
    if not (long := lengths >= reach).any():
        whose = "the data" if by is None else f"the longest series by {by}"
        raise UsageError(
            f"A window needs size + horizon = {reach:,} rows, and {whose} has {lengths.max():,}."
            " Use a smaller size or horizon."
        )
    short = [names[number] for number in np.flatnonzero(~long)]
    warning = (
        f"{len(short):,} of the {len(names):,} series by {by}, with"
        f" {plural(int(lengths[~long].sum()), 'row')}, are too short for a window of {reach:,} rows"
        f" and are left out: {listing(map(str, short))}. A smaller size or horizon would keep them."
    )
    order = None
    if codes is not None and (codes[1:] < codes[:-1]).any():
        order = np.argsort(codes, kind="stable")
    order, sorted_by = _in_time(source, time, codes, order)
    firsts = (lengths.cumsum() - lengths)[long]
    return Series(firsts, lengths[long], order, by, time, sorted_by, warning * bool(short))


def _in_time(
    source: Source, time: Any, codes: np.ndarray | None, order: np.ndarray | None
) -> tuple[np.ndarray | None, tuple[str, ...]]:
    """`order` with each series sorted by time, and the columns that it is sorted by if it moved."""
    automatic = isinstance(time, str) and time == "auto"
    found = date_columns(source) if automatic else {x: times_in(source, x) for x in _listed(time)}
    series = [] if codes is None else [codes]
    if automatic and not found:
        numbered = {keys: _steps([*series, *x], order) for keys, x in numbered_dates(source)}
        if any((steps > 0).all() for steps in numbered.values()):
            return order, ()
        if not (found := _finest(written_dates(source))):
            _refuse_unless_followed(source, numbered, series, order)
    names, times = [*found], [*found.values()]
    if not names:
        return order, ()
    if automatic and len(names) > 1:
        if any((_steps([*series, each], order) > 0).all() for each in times):
            return order, ()
        raise UsageError(
            f"The rows follow none of the date columns {listing(names)}. Name the one that orders"
            f" them with time=, and any that tell series apart with by=. {AS_THEY_STAND}"
        )
    if automatic and (clock := clock_column(source)) and _repeats([*series, *times]):
        names, times = [*names, clock], [*times, times_in(source, clock)]
    for name, each in zip(names, times, strict=True):
        if missing := int(np.count_nonzero(each != each)):
            raise UsageError(
                f"Column {name!r} gives no time for {plural(missing, 'row')}, so windows cannot put"
                f" them in order. Leave them out with subset(). {AS_THEY_STAND}"
            )
    steps, sorted_by = _steps([*series, *times], order), tuple[str, ...]()
    if (steps < 0).any():
        order, sorted_by = np.lexsort([*series, *times][::-1]), tuple(names)
        steps = _steps([*series, *times], order)
    if automatic and len(ties := np.flatnonzero(steps == 0)):
        most = int(np.diff(np.flatnonzero(np.r_[1, steps, 1])).max())  # rows of one time
        finer = () if sorted_by else calendar_columns(source, times[0], most)
        if any((_steps([*series, *times, each], order) > 0).all() for each in finer):
            return order, ()
        repeated = column_of(source, names[0])[ties[0] if order is None else order[ties[0]]]
        raise UsageError(
            f"Column {names[0]!r} has {repeated} more than once in a series, so windows may mix"
            " several. Name the columns that tell series apart with by=. If times do repeat, pass"
            f" time={names[0]!r}. {AS_THEY_STAND}"
        )
    return order, sorted_by


def _refuse_unless_followed(
    source: Source,
    numbered: dict[tuple[str, ...], np.ndarray],
    series: list[np.ndarray],
    order: np.ndarray | None,
) -> None:
    """`numbered` has the steps of such columns. Sorting by them unasked could scramble the rows."""
    for names, steps in numbered.items():
        if (steps < 0).any() or not has_finer_times(source, names):
            time = list(names) if names[1:] else names[0]
            raise UsageError(
                f"The time may be given by {listing(names)}, and does not rise from row to row. To"
                f" sort by it, pass time={time!r}, and by= for several series. {AS_THEY_STAND}"
            )
    for name, readings in short_dates(source):
        if all(_is_out_of_order([*series, each], order) for each in readings):
            raise UsageError(
                f"Column {name!r} holds dates without their year or century, which do not rise from"
                " row to row. To sort by them, add them in full, as in ds.with_fields(time=pandas"
                f".to_datetime(ds.column({name!r}), format=...).to_numpy()). Pass by= for several"
                f" series. {AS_THEY_STAND}"
            )


def _is_out_of_order(keys: list[np.ndarray], order: np.ndarray | None) -> bool:
    """Times that repeat may be mere labels, or those of several years, and so count for less."""
    steps = _steps(keys, order)
    falls, rises = (steps < 0).sum(), (steps > 0).sum()
    return bool(falls > (2 * rises if _repeats(keys) else 0))


def _finest(dates: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Without those that only name another's week, month or the like."""

    def is_period_of(own: np.ndarray, other: np.ndarray) -> bool:
        if own is other:
            return False
        order = np.lexsort([-own.view(np.int64), other])  # so it falls where it is the finer
        steps, finer = _steps([own], order), _steps([other], order)
        return bool((steps >= 0).all() and (steps < finer).any())

    return {k: x for k, x in dates.items() if not any(is_period_of(x, y) for y in dates.values())}


def _repeats(keys: list[np.ndarray]) -> bool:
    return not _steps(keys, np.lexsort(keys[::-1])).all()


def _listed(time: Any) -> list[str]:
    names = [] if time is None else list(time) if isinstance(time, list | tuple) else [time]
    if not all(isinstance(name, str) for name in names):
        raise UsageError(
            f"time is {time!r:.60}; expected a column's name, a list of them, or None."
        )
    return names


def _steps(keys: list[np.ndarray], order: np.ndarray | None) -> np.ndarray:
    """From each row to the next in that order: 1 if the keys rise, -1 if they fall, else 0."""
    steps = np.zeros(max(len(keys[0]) - 1, 0), np.int8)
    for key in keys:
        key = key if order is None else key[order]
        rises, falls = key[1:] > key[:-1], key[1:] < key[:-1]
        np.copyto(steps, rises.view(np.int8) - falls.view(np.int8), where=steps == 0)
    return steps
