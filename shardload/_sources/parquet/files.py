"""One Parquet file: what its footer says, and its rows in batches."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
import pyarrow as pa

from shardload._errors import ShardloadError, UsageError
from shardload._sources.parquet import metadata
from shardload._sources.parquet.layout import Member
from shardload._sources.table.cells import Cells
from shardload._store import manifest
from shardload._store.fields import as_arrow
from shardload._store.manifest import Schema
from shardload._text import listing, show_size

if TYPE_CHECKING:
    from pyarrow.parquet import ParquetFile

MAX_ROW_BYTES = 1_000_000_000
_BATCH_BYTES = 4 << 20
#: Gives a row group by its number.
Load: TypeAlias = Callable[[int], pa.Table]


@dataclass(frozen=True)
class File:
    path: Path
    split: str
    schema: pa.Schema
    groups: list[int]  # the rows to read of each row group
    row_bytes: int
    partitions: dict[str, str]  # from folders named `key=value`
    exported: Schema | None
    classes: dict[str, list[str]]
    needs_care: bool  # whether it has types that the first release took at face value
    load: Load | None = None  # for a data frame, which has no Parquet behind it
    #: A pandas index that is in no column. `batches` gives it as one, if asked.
    index: tuple[str, range] | None = None


@contextmanager
def _opened(path: Path) -> Iterator[ParquetFile]:
    from pyarrow.parquet import ParquetFile

    try:
        with (
            open(path, "rb") as raw,
            ParquetFile(
                raw,
                buffer_size=1 << 16,
                pre_buffer=False,
                page_checksum_verification=True,
                coerce_int96_timestamp_unit="us",  # nanoseconds wrap round after the year 2262
            ) as file,
        ):
            yield file
    except ShardloadError:
        raise
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise UsageError(f"{path} cannot be read as Parquet ({error}). Save it again.") from None


def examine(member: Member) -> File:
    path = member.path
    with _opened(path) as file:
        schema, leaves = file.schema_arrow, list(file.schema)
        groups = list(map(file.metadata.row_group, range(file.num_row_groups)))
    refuse_repeated_names(schema, path)
    partitions = {key: value for key, value in member.partitions.items() if key not in schema.names}
    exported, split = None, member.split
    if described := (schema.metadata or {}).get(b"shardload"):
        exported, splits = manifest.parse_description(described, path)
        if schema.names != exported_names(exported):  # changed since, and the metadata came along
            exported = None
        split = split if member.asked else splits[0]
    rows = [group.num_rows for group in groups]
    # A few bytes of the file may stand for a list of billions of equal values.
    lists = [place for place, leaf in enumerate(leaves) if leaf.max_repetition_level]
    sizes = [
        max(group.total_byte_size, sum(4 * group.column(place).num_values for place in lists))
        for group in groups
    ]
    if (
        most := max((s // max(1, n) for s, n in zip(sizes, rows, strict=True)), default=0)
    ) > MAX_ROW_BYTES:
        raise UsageError(
            f"{path} has rows of {show_size(most)}, over the limit of {show_size(MAX_ROW_BYTES)}."
            " Divide them into smaller ones."
        )
    row_bytes = max(sum(sizes) // max(1, sum(rows)), 8 * len(schema), 1)
    needs_care = any(leaf.physical_type == "INT96" for leaf in leaves) or any(
        b"ARROW:extension:name" in (column.metadata or {})
        or isinstance(column.type, pa.BaseExtensionType)
        or pa.types.is_duration(column.type)
        for column in schema
    )
    classes, index = metadata.classes(schema), metadata.index_range(schema, sum(rows))
    what = path, split or "train", schema, rows, row_bytes, partitions
    return File(*what, exported, classes, needs_care, index=index)


def refuse_repeated_names(schema: pa.Schema, path: Path) -> None:
    if repeated := [name for name, count in Counter(schema.names).items() if count > 1]:
        raise UsageError(f"{path} has several columns named {listing(repeated)}. Rename them.")


def exported_by_columns(schema: Schema) -> bool:
    """A plain table is exported by its source's columns, and anything else by its fields."""
    return schema.kind == "table" and "image_column" not in schema.details


def exported_names(schema: Schema) -> list[str]:
    if not exported_by_columns(schema):
        return [field.name for field in schema.fields]
    return [*schema.columns, *(field.name for field in schema.fields if not field.columns)]


def runs(file: File, rows: int) -> Iterator[tuple[list[int], int]]:
    """Neighbouring row groups of at most this many rows, or single ones."""
    groups: list[int] = []
    total = 0
    for group, size in enumerate(file.groups):
        if groups and total + size > rows:
            yield groups, total
            groups, total = [], 0
        groups.append(group)
        total += size
    yield groups, total


def _text_bytes(reader: ParquetFile, file: File, names: list[str], group: int) -> int:
    """In a group's first rows. The footer counts a text that repeats only once."""
    wanted, kinds = set(names), (pa.string(), pa.large_string())
    texts = [
        column.name for column in file.schema if column.name in wanted and column.type in kinds
    ]
    if not texts or not file.groups:
        return 0
    first = next(reader.iter_batches(4, [group], texts, use_threads=False), None)
    return first.nbytes // first.num_rows if first else 0


def batches(file: File, names: list[str], groups: list[int] | None) -> Iterator[pa.RecordBatch]:
    """`groups` are neighbours."""
    if not file.index or file.index[0] not in names:
        yield from _stored(file, names, groups)
        return
    (name, values), row = file.index, sum(file.groups[: groups[0]]) if groups else 0
    for batch in _stored(file, [other for other in names if other != name], groups):
        numbers = np.arange(row, row := row + batch.num_rows) * values.step + values.start
        yield batch.append_column(name, as_arrow(numbers)).select(names)


def _stored(file: File, names: list[str], groups: list[int] | None) -> Iterator[pa.RecordBatch]:
    if file.load:
        for group in range(len(file.groups)) if groups is None else groups:
            table = file.load(group).select(names).slice(0, file.groups[group])
            yield from table.combine_chunks().to_batches()
        return
    stored = [name for name in names if name not in file.partitions]
    with _opened(file.path) as reader:
        row_bytes = max(file.row_bytes, _text_bytes(reader, file, stored, (groups or [0])[0]))
        rows = min(_BATCH_BYTES // row_bytes, 1 << 16)
        rows = max(rows, min(64, 16 * _BATCH_BYTES // row_bytes), 1)
        for group in range(len(file.groups)) if groups is None else groups:
            left = file.groups[group]
            for batch in (
                reader.iter_batches(rows, [group], stored, use_threads=False) if left else []
            ):
                batch = batch.select(stored).slice(0, left)
                for name in names[len(stored) :]:
                    same = Cells.of([file.partitions[name]] * batch.num_rows).packed()
                    batch = batch.append_column(name, same)
                yield batch
                if not (left := left - batch.num_rows):
                    break
