"""The columns that give a table's times, whether they are stored as dates, text or numbers."""

import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import takewhile

import numpy as np

from shardload._base.dates import FAR_AHEAD, microseconds
from shardload._base.errors import UsageError
from shardload._store.rows import read_column
from shardload._views.added import added_in
from shardload._views.measures import column_of
from shardload._views.shards import shards_in
from shardload._views.source import Source

AS_THEY_STAND = "time=None takes the rows as they stand."
_CLOCK = re.compile(r"(?i)([01]?\d|2[0-4])[:.]([0-5]\d)(?:[:.]([0-5]\d))? ?([ap]m)?")
_ISO = re.compile(r"\d{4}-\d\d-\d\d([T ][\d:.]+)?")
#: Weeks, months and days without marks, as dates that sort alike.
_PERIODS = {
    r"(\d{4})[-/m](\d\d?)": r"\1-\2-1",
    r"(\d{4})[-/ ]?([a-z]{3,9})": r"\1-\2-1",
    r"(?:([a-z]{3,9})[-/ ]?|(\d\d?)[-/ ])(\d{4})": r"\3-\1\2-1",
    r"((?:19|20)\d\d)(\d\d)(\d\d)": r"\1-\2-\3",
    r"(\d\d?)([a-z]{3})(\d{4})": r"\3-\2-\1",
    r"(\d{4})[-/ ]?w(\d)": r"\1-1-1 0:0\2",
    r"(\d{4})[-/ ]?w(\d\d)": r"\1-1-1 0:\2",
    r"(\d{4})-?w(\d\d)-?(\d)": r"\1-1-1 0:\2:0\3",
}
_QUARTER = re.compile(r"(\d{4})[- ]?q([1-4])|(?:q([1-4])[-/ ]?|([1-4])q)(\d{4})")
#: `Jan-15` has a year or a day, and `15-Jan` too.
_SHORT = re.compile(r"([a-z]{3,9})[-/ ](\d\d?)|(\d\d?)[-/ ]([a-z]{3,9})")
_YEAR, _CENTURY = 366 * 86_400 * 10**6, 36_525 * 86_400 * 10**6  # in microseconds
#: The least value by which a column so named counts as a time. A `date` may be a day of the month.
_NUMBERED = {r"date|datetime|timestamp|year": 1000, r"(.*[_ ])?(date|time|timestamp)": 10_000_000}
_FINER = re.compile(r"(?i).*(quarter|season|period|month|week|day|doy|date|hour|hr|time|minute)")
#: The names of columns that count through a longer period, with the days that each step takes.
_CALENDAR = {r"month": 30, r"week": 7, r"(week)?day|day_?of_?(week|month|year)|do[wy]": 1}
_FIRST_ROWS = 8


def date_columns(source: Source) -> dict[str, np.ndarray]:
    """Those of the table, or else those that were added."""
    stored = shards_in(source)[0].reader.schema.fields
    dates = (field for field in stored if field.dense and field.dtype.kind == "M")
    names = [x for f in dates for x in f.columns or ([] if f.shape else [f.name])]
    added = ((name, f) for name, each in added_in(source).items() for f in each.parts[0].stored)
    names = names or [name for name, f in added if f.scalar and f.dtype.kind == "M"]
    return {name: column_of(source, name) for name in names}


def written_dates(source: Source) -> dict[str, np.ndarray]:
    """The columns of text that is all dates, and not always the same."""
    found = {name: _dates(column_of(source, name), name) for name in _beginning_with_dates(source)}
    return {name: x for name, x in found.items() if x is not None and (x != x[0]).any()}


def short_dates(source: Source) -> Iterator[tuple[str, list[np.ndarray]]]:
    """Columns of text that lack the year or the century, with each way to read them.

    Each row is taken to be near the one before, so these tell a direction, and cannot sort.
    """
    for name in _beginning_with_dates(source):
        texts, readings = column_of(source, name), []
        for order, dates in _readings(texts).items():
            times, known = np.full(len(dates), np.nan), ~np.isnat(dates)
            yearless = order == "mdy" and _SHORT.fullmatch(_first(texts))
            period = _YEAR if yearless else _CENTURY
            times[known] = np.unwrap(dates[known].view(np.int64), period=period)
            readings.append(times)
        if readings and len({*texts} - {None}) > 1:
            yield name, readings


def numbered_dates(source: Source) -> Iterator[tuple[tuple[str, ...], list[np.ndarray]]]:
    """Such as 20240131, seconds since 1970, or a year with its month. Only names speak for them."""
    columns = {name.lower(): name for name in shards_in(source)[0].reader.schema.columns}
    for word, name in columns.items():
        if least := next((n for form, n in _NUMBERED.items() if re.fullmatch(form, word)), 0):
            finer = ("month", "day", "hour") if word == "year" else ("hour",)
            names = [name, *map(columns.__getitem__, takewhile(columns.__contains__, finer))]
            read = ((each, column_of(source, each)) for each in names)
            found = dict(takewhile(lambda pair: pair[1].dtype.kind in "iuf", read))
            if found and not (found[name] < least).any():
                yield tuple(found), list(found.values())


def has_finer_times(source: Source, known: Collection[str]) -> bool:
    """Whether another column is named as if it told rows of one time apart."""
    columns = shards_in(source)[0].reader.schema.columns
    return any(_FINER.match(name) for name in columns if name not in known)


def calendar_columns(source: Source, times: np.ndarray, repeats: int) -> Iterator[np.ndarray]:
    """Those of which so many steps fit between two of the times. A cohort's age does not."""
    gaps = np.diff(np.unique(times)) / np.timedelta64(1, "D")
    days = 0 if not len(gaps) else 7 if gaps.min() < 1 else gaps.min()  # see `_PERIODS` for weeks
    for name in shards_in(source)[0].reader.schema.columns:
        step = next((n for form, n in _CALENDAR.items() if re.fullmatch(form, name.lower())), 0)
        fits = 0 < repeats * step <= 1.2 * days  # months differ in length
        if fits and (values := column_of(source, name)).dtype.kind in "iuf":
            yield values


def clock_column(source: Source) -> str | None:
    """One that gives the time of day beside a date. A `time` of numbers may be a duration."""
    for name in shards_in(source)[0].reader.schema.columns:
        if name.lower() in ("hour", "hr", "time"):
            values = column_of(source, name)
            if _seconds(values) is not None if values.dtype == object else name.lower() != "time":
                return name
    return None


def times_in(source: Source, name: str) -> np.ndarray:
    values = column_of(source, name)
    if values.dtype != object:
        return values
    if not any(isinstance(value, str) for value in values):
        return values.astype(np.float64)
    if (times := _seconds(values)) is None and (times := _dates(values, name)) is None:
        raise UsageError(
            f"Column {name!r} holds text, whose order need not be that of time. Name a column of"
            f" dates or numbers. {AS_THEY_STAND}"
        )
    return times


def _beginning_with_dates(source: Source) -> Iterator[str]:
    reader = shards_in(source)[0].reader
    for field in reader.schema.fields:
        texts = (field.columns or [field.name]) if field.kind == "text" else field.categories
        for name in texts or ():
            first = read_column(reader, name, np.arange(min(len(reader), _FIRST_ROWS)))
            if any(_moment(x, "dmy") or _moment(x, "mdy") for x in first if isinstance(x, str)):
                yield name


def _dates(texts: np.ndarray, name: str) -> np.ndarray | None:
    """None unless all are dates or missing."""
    if _ISO.fullmatch(str(texts[0])):
        with suppress(ValueError):
            return texts.astype("datetime64[us]")
    if not (ways := [*_readings(texts).values()]):
        return None
    first, far = _first(texts), (ways[0].view(np.int64) >= FAR_AHEAD).any()
    if _SHORT.fullmatch(first) or (far and not re.search(r"\d{4}", first)):
        return None
    if (ways[0].argsort(kind="stable") != ways[-1].argsort(kind="stable")).any():
        raise UsageError(
            f"Column {name!r} holds dates as text, which may have the day or the month first."
            f' Convert with type={{{name!r}: "date"}} and date_order="dmy" or "mdy".'
            f" {AS_THEY_STAND}"
        )
    return ways[0]


def _readings(texts: np.ndarray) -> dict[str, np.ndarray]:
    """By each order of day and month in which all are dates or missing."""
    different, ways = set(texts) - {None}, {}
    for order in ("dmy", "mdy"):
        moments = {text: _moment(str(text), order) for text in different}
        if moments and None not in moments.values():
            ways[order] = np.array([*map(moments.get, texts)], "datetime64[us]")
    return ways


def _first(texts: np.ndarray) -> str:
    return next(str(text) for text in texts if text is not None).strip().lower()


def _moment(text: str, order: str) -> int | None:
    if (moment := microseconds(text := text.strip().lower(), order)) is not None:
        return moment
    if short := _SHORT.fullmatch(text):
        month, number = short[1] or short[4], int(short[2] or short[3])
        day = f"2000-{month}-{number}" if order == "mdy" else f"{2000 + number}-{month}-1"
        return microseconds(day, order)
    if quarter := _QUARTER.fullmatch(text):
        year, number = quarter[1] or quarter[5], int(quarter[2] or quarter[3] or quarter[4])
        return microseconds(f"{year}-{3 * number - 2}-1", order)
    for form, spelt in _PERIODS.items():
        if period := re.fullmatch(form, text):
            return microseconds(period.expand(spelt), order)
    return None


def _seconds(values: np.ndarray) -> np.ndarray | None:
    """Since midnight, if all are written as on a clock."""
    seconds = {}
    for text in set(values) - {None}:
        if not (found := _CLOCK.fullmatch(str(text))):
            return None
        hour, minute, second = map(int, found.groups(0)[:3])
        hour = hour % 12 + 12 * (found[4].lower() == "pm") if found[4] else hour
        seconds[text] = 3600 * hour + 60 * minute + second
    return np.array([*map(seconds.get, values)], float)
