"""Batches of any size in, shards of one size out."""

import dataclasses
import math
import re
import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from shardload._base.memory import fresh
from shardload._store import shard as shard_file
from shardload._store.codes import coded, may_have_codes
from shardload._store.digest import Digest
from shardload._store.fields import Batch, Column, Field, Ragged, offsets_of
from shardload._store.folder import Folder
from shardload._store.manifest import Split
from shardload._store.names import SHARD_NAME
from shardload._store.shard import Shard, values_of
from shardload._store.statistics import MAX_STORED_COLUMNS, Stats

#: A thread's next task takes over its last one's rows. The allocator would often hold on to both.
_spare = threading.local()


@dataclass
class Written:
    """Consecutive shards of one split, and what is known of their values."""

    shards: list[Shard] = dataclasses.field(default_factory=list)
    digest: Digest = dataclasses.field(default_factory=Digest)
    stats: dict[str, Stats] = dataclasses.field(default_factory=dict)

    def extend(self, later: "Written") -> None:
        self.shards += later.shards
        self.digest = self.digest.followed_by(later.digest)
        for name, stats in later.stats.items():
            self.stats[name] = self.stats[name].merged(stats) if name in self.stats else stats

    def as_split(self) -> Split:
        return Split(self.shards, self.digest.hex(), self.stats, self.digest)


class ShardWriter:
    """Writes one task's rows. It holds one shard in memory."""

    def __init__(
        self,
        folder: Folder,
        fields: Sequence[Field],
        split: str,
        task: int,
        shard_size: int,
        compact: bool = True,
    ) -> None:
        self.to_code = [field for field in fields if compact and may_have_codes(field)]
        self.folder, self.fields, self.shard_size = folder, fields, shard_size
        self.prefix = f"{re.sub(r'[^A-Za-z0-9]', '_', split)[:64] or '_'}-{task:06d}"
        self.written = Written()
        self.row_bytes = sum(field.item_bytes if field.dense else 8 for field in fields)
        capacity = max(1, shard_size // self.row_bytes)
        # Untouched pages cost nothing, and rows are copied once instead of joined later.
        self.dense = _empty({f.name: ((capacity, *f.shape), f.dtype) for f in fields if f.dense})
        self.ragged: dict[str, list[Ragged]] = {f.name: [] for f in fields if not f.dense}
        self.rows = self.bytes = 0

    def add(self, batch: Batch) -> None:
        rows = _checked_rows(batch, self.fields)
        ends = np.arange(rows + 1) * self.row_bytes
        for field in self.fields:
            if isinstance(column := batch[field.name], Ragged):
                ends += column.offsets * field.item_bytes
        start = 0
        while start < rows:
            room = self.shard_size - self.bytes
            stop = int(np.searchsorted(ends, ends[start] + room, side="right")) - 1
            stop = max(stop, start if self.rows else start + 1)  # one row may exceed the size
            for name, column in batch.items():
                if isinstance(column, Ragged):
                    self.ragged[name].append(column[start:stop])
                else:
                    self.dense[name][self.rows : self.rows + stop - start] = column[start:stop]
            self.rows += stop - start
            self.bytes += int(ends[stop] - ends[start])
            if (start := stop) < rows:
                self._flush()

    def close(self) -> Written:
        if self.rows:
            self._flush()
        _spare.arrays = self.dense
        return self.written

    def _flush(self) -> None:
        batch = {field.name: self._take(field) for field in self.fields}
        stats = {
            field.name: Stats.of(self.dense[field.name][: self.rows], field)
            for field in self.fields
            if field.numeric and math.prod(Stats.shape_for(field)) <= MAX_STORED_COLUMNS
        }
        digest = Digest.of(batch)  # before codes overwrite the values
        tried = ((f.name, coded(values_of(batch[f.name]), self.bytes)) for f in self.to_code)
        codes = {name: each for name, each in tried if each}
        identity = shard_file.identify(self.fields, batch, codes)
        name = f"{self.prefix}-{len(self.written.shards):05d}-{identity}.arrow"
        with self.folder.writing(name) as file:
            shard = shard_file.write(file, name, self.fields, batch, codes, identity)
        self.written.extend(Written([shard], digest, stats))
        self.rows = self.bytes = 0

    def _take(self, field: Field) -> Column:
        if field.dense:
            return self.dense[field.name][: self.rows]
        parts, self.ragged[field.name] = self.ragged[field.name], []
        lengths = np.concatenate([part.lengths for part in parts])
        return Ragged(np.concatenate([part.values for part in parts]), offsets_of(lengths))


def next_task(files: Iterable[str]) -> int:
    """The number from which tasks give names that sort after these."""
    numbers = (int(name.split("-")[1]) for name in files if SHARD_NAME.fullmatch(name))
    return max(numbers, default=-1) + 1


def read_back(folder: Folder, shard: Shard, fields: Sequence[Field]) -> Batch:
    """A shard's rows, read into memory and checked."""
    with folder.reading(shard.file) as file:
        whole, place = file.read(), f"{folder}/{shard.file}"
    shard_file.check_sum(whole, shard, place)
    return shard_file.decode(pa.py_buffer(whole), shard, fields, place)


def _empty(layout: dict[str, tuple[tuple[int, ...], np.dtype]]) -> dict[str, np.ndarray]:
    spare: dict[str, np.ndarray] = vars(_spare).pop("arrays", {})
    if layout == {name: (array.shape, array.dtype) for name, array in spare.items()}:
        return spare
    return {name: fresh(*form) for name, form in layout.items()}


def _checked_rows(batch: Batch, fields: Sequence[Field]) -> int:
    """A source that breaks its own schema must not be cast into shape silently."""
    rows = len(batch[fields[0].name])
    for field in fields:
        column = batch[field.name]
        values = values_of(column)
        found = (len(column), not isinstance(column, Ragged), values.dtype, values.shape[1:])
        expected = (rows, field.dense, field.dtype, field.shape)
        if found != expected:
            raise TypeError(f"field {field.name!r} got {found}, and its schema says {expected}")
    return rows
