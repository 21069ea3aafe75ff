"""Offer Parquet files to the table planner, with their row groups divided into tasks."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import accumulate, islice
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from shardload._errors import UsageError
from shardload._sources.first_rows import MAX_ROWS, Allowance
from shardload._sources.options import DROP
from shardload._sources.parquet import metadata, typed
from shardload._sources.parquet.files import File, batches, examine, exported_by_columns, runs
from shardload._sources.parquet.layout import Layout
from shardload._sources.parquet.typed import TypedRows
from shardload._sources.protocol import Batches, Job, Plan, Task
from shardload._sources.table import planner
from shardload._sources.table.following import without_pictures
from shardload._sources.table.options import SHAPING
from shardload._sources.table.settings import Settings, advised, like_schema
from shardload._sources.table.spelling import Reading
from shardload._store.fields import Field, as_arrow
from shardload._store.manifest import Schema
from shardload._text import plural

if TYPE_CHECKING:
    from shardload._sources.table.pictured import Supply

_UNITS = {"s": "seconds", "ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"}


def plan(job: Job) -> Plan:
    layout = Layout(job.inputs, job.base.columns if job.base else ())
    allowance, found = Allowance(job.options), []
    for file in map(examine, layout.without(job.skipped)):
        if allowance.left(file.split) != 0:
            found.append(replace(file, groups=[allowance.take(file.split, n) for n in file.groups]))
    if not found:
        raise UsageError(f"{job.inputs[0].path} is a Delta table without rows. Name another.")
    exported = found[0].exported
    if any(file.exported != exported for file in found):
        exported = None
    if exported and not exported_by_columns(exported):
        return _restored(found, exported, job, allowance.notes())
    notes = [f"Read {plural(len(found), 'Parquet file')}, with the types given there."]
    notes += allowance.notes() + ([] if exported else layout.notes)
    return plan_files(job, found, notes, layout.warnings, exported)


def plan_files(
    job: Job,
    found: list[File],
    notes: list[str],
    warnings: list[str],
    exported: Schema | None = None,
) -> Plan:
    like, found = like_schema(job.options), _with_one_index(found, job.base)
    if exported and not like and not job.options.given.keys() & {*SHAPING, DROP}:
        like = exported
        notes.append("Restored the fields that `shardload export` wrote.")
    names, _ = planner.united([(f.path, [*f.schema.names, *f.partitions]) for f in found])
    settings = Settings(names, job.options, like and without_pictures(like))
    pictures = _pictures(found, names, job, like)
    numbered = pictures.columns if pictures else []
    dropped = {names[number] for number in settings.dropped}.union(numbered)
    kept = [[n for n in (*f.schema.names, *f.partitions) if n not in dropped] for f in found]
    kept = [
        own + [n for n in numbered if n in f.schema.names]
        for f, own in zip(found, kept, strict=True)
    ]
    places = [{name: place for place, name in enumerate(own)} for own in kept]
    positions = [np.array([own.get(name, -1) for name in names]) for own in places]
    firsts = accumulate((sum(file.groups) for file in found), initial=0)
    readers = [
        partial(_blocks, *each, numbered)
        for each in zip(found, kept, positions, firsts, strict=False)
    ]
    numbers = {name: number for number, name in enumerate(names)}
    readings, classes = _readings(found, dropped, numbers), _classes(found, dropped)

    def parts(row_bytes: float, mixed: bool) -> Iterator[planner.Part]:
        for file, reader in zip(found, readers, strict=True):
            for groups, rows in runs(file, int(job.shard_size / row_bytes)):
                yield file.split, partial(reader, groups), rows

    samples = [block for reader in readers[:4] for block in islice(reader(None), 1)]
    durations = _durations(found[0], dropped, job.base or like)
    notes += [
        f"Read the durations of {n!r} as numbers of {_UNITS[u]}." for n, u in durations.items()
    ]
    notes += _calendar_notes(found, dropped)
    arrays = {n: _array_field(found, n) for n, r in readings.items() if r.kind == "array"}
    arrays |= {name: Field(name, "int64") for name in numbered}
    readings |= dict.fromkeys(numbered, Reading("array", declared=True))
    source = planner.Table(
        names,
        [(file.path, own) for file, own in zip(found, positions, strict=True)],
        samples,
        lambda: samples,
        parts,
        sum(sum(file.groups) for file in found),
        lambda: (notes, warnings),
        {numbers[n] for file in found for n in metadata.index_names(file.schema) if n in numbers},
        {numbers[name]: reading for name, reading in readings.items()},
        {numbers[name]: field for name, field in arrays.items()},
        partitions={numbers[name] for file in found for name in file.partitions},
        classes={numbers[name]: own for name, own in classes.items()},
        pictures=pictures,
        durations=durations,
    )
    return planner.plan(source, job, like)


def _with_one_index(found: list[File], base: Schema | None) -> list[File]:
    """Whether pandas makes a column of an index depends on its values, as after a filter."""
    wanted = {*base.columns} if base else {name for file in found for name in file.schema.names}
    alike = []
    for file in found:
        schema = file.schema
        if file.index and file.index[0] in wanted and file.index[0] not in schema.names:
            schema = schema.append(pa.field(file.index[0], pa.int64()))
        else:
            file = replace(file, index=None)
        if metadata.UNNAMED_INDEX not in wanted and metadata.UNNAMED_INDEX in schema.names:
            schema = schema.remove(schema.get_field_index(metadata.UNNAMED_INDEX))
        alike.append(replace(file, schema=schema))
    return alike


def _pictures(found: list[File], names: list[str], job: Job, like: Schema | None) -> Supply | None:
    if not any(map(typed.may_hold_files, found[0].schema.types)):
        return None
    from shardload._sources.parquet.embedded import embedded_in  # tables need no Pillow

    return embedded_in(found, names, job, like)


def _readings(
    found: list[File], dropped: set[str], numbers: Mapping[str, int]
) -> dict[str, Reading]:
    readings: dict[str, Reading] = {}
    units: dict[str, str] = {}
    for file in found:
        for column in file.schema:
            if column.name in dropped or (pa.types.is_null(column.type) and len(found) > 1):
                continue
            reading = typed.reading_of(column.type)
            advice = advised(numbers[column.name], column.name)
            metadata.refuse_other_meanings(column, file.path, advice)
            unit = column.type.unit if pa.types.is_duration(column.type) else ""
            alike = units.setdefault(column.name, unit) == unit
            if reading is None or readings.setdefault(column.name, reading) != reading or not alike:
                expected = "numbers, booleans, dates, strings or lists of numbers"
                raise UsageError(
                    f"{file.path}: column {column.name!r} has the type {column.type}; expected"
                    f" {'the type it has in the other files' if reading else expected}. Cast it,"
                    f" or leave it out with --drop {advice}."
                )
    return readings


def _classes(found: list[File], dropped: set[str]) -> dict[str, list[str]]:
    classes: dict[str, list[str]] = {}
    for file in found:
        for name, own in file.classes.items():
            if name not in dropped and classes.setdefault(name, own) != own:
                raise UsageError(
                    f"{file.path} has other class names for column {name!r} than the files before"
                    " it, so their numbers do not mean the same. Convert them one at a time."
                )
    return classes


def _durations(file: File, dropped: set[str], earlier: Schema | None) -> dict[str, str]:
    """The unit of each such column. It must be that of the data set that the table follows."""
    units = {
        column.name: column.type.unit
        for column in file.schema
        if pa.types.is_duration(column.type) and column.name not in dropped
    }
    stored = earlier.details.get("durations", {}) if earlier else {}
    for name, unit in units.items():
        if stored.get(name, unit) != unit:
            raise UsageError(
                f"{file.path}: column {name!r} has durations in {unit!r}, and the data set's are"
                f" in {stored[name]!r}. Cast it to that unit."
            )
    return units


def _calendar_notes(found: list[File], dropped: set[str]) -> list[str]:
    columns = [column for column in found[0].schema if column.name not in dropped]
    dated = any(pa.types.is_date(c.type) or pa.types.is_timestamp(c.type) for c in columns)
    if dated and any(metadata.has_julian_dates(file.schema) for file in found):
        return ["Spark wrote this in its legacy calendar: dates before 1582 are days off."]
    return []


def _array_field(found: list[File], name: str) -> Field:
    lengths, first = set(), None
    for file in found:
        for batch in batches(file, [name], None) if name in file.schema.names else []:
            first = batch.column(0) if first is None else first
            lengths |= typed.distinct_lengths(batch.column(0))
            if len(lengths) > 1:
                break
    if first is None:
        raise UsageError(f"{found[0].path} holds no rows. Check that it is complete.")
    return typed.array_field(name, first, len(lengths) > 1 or lengths == {0})


def _blocks(
    file: File,
    names: list[str],
    positions: np.ndarray,
    first: int,
    numbered: list[str],
    groups: list[int] | None,
) -> Iterator[TypedRows]:
    """The `numbered` columns come last. They are not read, and count the rows from `first`."""
    row = sum(file.groups[: groups[0]]) if groups else 0
    classes = {place: file.classes[n] for place, n in enumerate(names) if file.classes.get(n)}
    read = [name for name in names if name not in numbered]
    for batch in batches(file, read, groups):
        numbers = np.arange(row, row := row + batch.num_rows)
        for name in names[len(read) :]:
            batch = batch.append_column(name, as_arrow(first + numbers))
        yield TypedRows(batch, positions, file.path, numbers, classes)


def _restored(found: list[File], schema: Schema, job: Job, notes: list[str]) -> Plan:
    if given := [option for option in job.options.given if option is not MAX_ROWS]:
        flag = given[0].flag
        raise UsageError(f"{flag} does not apply to {found[0].path}, an export of {schema.kind}.")
    tasks = [
        Task(file.split, partial(_restore, file, schema.fields, groups), rows)
        for file in found
        for groups, rows in runs(file, job.shard_size // file.row_bytes)
    ]
    notes = ["Restored the fields that `shardload export` wrote.", *notes]
    return Plan(schema, tasks, sum(task.work for task in tasks), notes)


def _restore(file: File, fields: list[Field], groups: list[int]) -> Batches:
    for batch in batches(file, [field.name for field in fields], groups):
        yield {
            f.name: typed.column_of(batch.column(f.name), f, f"{file.path}, row 1") for f in fields
        }
