"""Shard files and their maps, which are opened once and checked again before they are read.

A shard is an uncompressed Arrow IPC file of one record batch, with a column for each field.
A field that is stored as codes is an Arrow dictionary.
"""

import ctypes
import math
import mmap
import os
import sys
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from shardload._base.errors import StorageError
from shardload._store.codes import DIVIDED, Coded, Coding
from shardload._store.fields import Batch, Column, Field, Ragged, as_arrow, as_bytes
from shardload._store.paging import ask_for

_END_BYTES = 1 << 12
_ID_KEY = b"shardload.id"
REMEDY = "Restore it from a copy, or convert the source again with --force."
_ARROW_END = "ARROW1"
_PIECES_PER_WRITE = 256  # up to 16 bytes each, and the smallest pipe holds 4,096
#: The columns of `Maps.codings`. All are 0 for full values. The place is the dictionary's address,
#: and the last two are as in `DIVIDED`.
WIDTH, SIZE, SERIES, PLACE, DIVISOR, HALVES = CODING = range(6)
_KERNEL_READS = hasattr(os, "writev")  # Windows has none, and lets nobody cut a mapped file


if sys.platform == "linux":
    _libc = ctypes.CDLL(None, use_errno=True)
    _libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long
    _libc.mmap.restype = ctypes.c_ssize_t
    _libc.munmap.argtypes = ctypes.c_void_p, ctypes.c_size_t

    class _SharedMap:
        """Arrow's maps are private, and Linux copies a private map's pages when a GPU locks them.

        Python's keep a descriptor each, of which a process may have only a thousand.
        """

        def __init__(self, path: Path) -> None:
            with open(path, "rb") as file:
                self.size = os.fstat(number := file.fileno()).st_size
                self.address = _libc.mmap(0, self.size, mmap.PROT_READ, mmap.MAP_SHARED, number, 0)
            if self.address == -1:
                raise OSError(code := ctypes.get_errno(), os.strerror(code))
            weakref.finalize(self, _libc.munmap, self.address, self.size).atexit = False

    def mapped(path: Path, dictionaries: Sequence[int] = ()) -> pa.Buffer:
        """Only what describes the file is brought in: its ends, and what follows a dictionary."""
        whole = _SharedMap(path)
        end = min(_END_BYTES, whole.size)
        starts = np.minimum([*accumulate(dictionaries, initial=0), whole.size], whole.size - end)
        ask_for(whole.address + starts, end)
        return pa.foreign_buffer(whole.address, whole.size, base=whole)

else:

    def mapped(path: Path, dictionaries: Sequence[int] = ()) -> pa.Buffer:
        with pa.memory_map(os.fsencode(path)) as file:
            # Arrow fetches whatever is read, so the buffer is made from a small first part.
            size, start = file.size(), file.read_buffer(_END_BYTES)
        return pa.foreign_buffer(start.address, size, base=start)


@dataclass(frozen=True)
class Shard:
    """A shard as the manifest lists it."""

    file: str
    rows: int
    bytes: int
    id: str  # a hash of the values, repeated inside the file so that a swap shows without a read
    checksum: str  # XXH3-64 of the whole file
    codes: tuple[Coding, ...] = ()
    saved: int = 0  # bytes, by those codes

    def coding(self, field: Field) -> Coding | None:
        return next((each for each in self.codes if each.field == field.name), None)

    def item_bytes(self, field: Field) -> int:
        """As `Field.item_bytes`, in this file."""
        coding = self.coding(field)
        return coding.width * math.prod(field.shape) if coding else field.item_bytes


class Stamp(NamedTuple):
    """What changes when a file is copied, replaced or written to. Times are in nanoseconds."""

    inode: int
    written: int
    changed: int  # a restored file may get its old inode and time of writing, but never this


def identify(fields: Sequence[Field], batch: Batch, coded: Mapping[str, Coded]) -> str:
    """The same values as codes are another file, so they get another name."""
    digest = xxhash.xxh3_64(repr([(f.name, f.type, f.shape, f.kind) for f in fields]).encode())
    for field in fields:
        column = batch[field.name]
        arrays = [column.offsets, column.values] if isinstance(column, Ragged) else [column]
        if field.name in coded:
            arrays[-1:] = coded[field.name][:2]
        for array in arrays:
            digest.update(as_bytes(array).data)
    return digest.hexdigest()


def write(
    file: BinaryIO,
    name: str,
    fields: Sequence[Field],
    batch: Batch,
    coded: Mapping[str, Coded],
    identity: str,
) -> Shard:
    def write_to(sink: object, coded: Mapping[str, Coded]) -> None:
        arrays = [_to_arrow(f, batch[f.name], coded.get(f.name)) for f in fields]
        types = [(f.name, array.type) for f, array in zip(fields, arrays, strict=True)]
        with pa.ipc.new_file(sink, schema := pa.schema(types, {_ID_KEY: identity})) as writer:
            writer.write_batch(pa.record_batch(arrays, schema=schema))

    write_to(sink := _Checksummed(file), coded)
    codes = [Coding(n, c.codes.itemsize, len(c.dictionary), c.series) for n, c in coded.items()]
    saved = 0
    if coded:  # to the byte, since the block shuffle's order depends on the full size
        write_to(in_full := pa.MockOutputStream(), {})
        saved = in_full.size() - sink.size
    rows, checksum = len(batch[fields[0].name]), sink.digest.hexdigest()
    return Shard(name, rows, sink.size, identity, checksum, tuple(codes), saved)


class MappedShard:
    """A shard whose size, identity and layout are proven, as read-only views of its map.

    It holds no descriptor, and the map lasts as long as any of its views.
    """

    def __init__(self, path: Path, shard: Shard, fields: Sequence[Field]) -> None:
        self.path, self.stamp = str(path), checked_stamp(path, shard)
        try:
            sizes = [c.size * f.dtype.itemsize for f in fields if (c := shard.coding(f))]
            whole = mapped(path, sizes)
            #: A column holds codes if it has a dictionary.
            self.columns, self.dictionaries = _stored(whole, shard, fields, str(path))
        except (OSError, pa.ArrowException) as error:
            if isinstance(error, StorageError):
                raise
            raise StorageError(f"{path} cannot be mapped: {error}. {REMEDY}") from None
        self.bytes = np.frombuffer(whole, np.uint8)
        # The footer repeats the id; while that reads back, the file is neither cut nor rewritten.
        footer = whole.size - 10 - int.from_bytes(self.bytes[-10:-6].tobytes(), "little")
        start = footer + self.bytes[footer:].tobytes().rfind(shard.id.encode())
        self.footer_id = self.bytes[start : start + len(shard.id)].data
        self.end = self.bytes[-6:].data

    def check_codes(self) -> None:
        """It reads them all."""
        _check_codes(self.columns, self.dictionaries, self.path)


def checked_stamp(path: Path | str, shard: Shard) -> Stamp:
    """Raises unless the file is there at its full size."""
    try:
        found = os.stat(path)
    except FileNotFoundError:
        raise StorageError(f"Shard {path} is missing. {REMEDY}") from None
    except OSError as error:
        raise StorageError(f"Shard {path} cannot be read: {error.strerror}. {REMEDY}") from None
    if found.st_size != shard.bytes:
        fault = "truncated" if found.st_size < shard.bytes else "replaced"
        raise StorageError(
            f"Shard {path} has been {fault}: it has {found.st_size:,} bytes, and the manifest"
            f" says {shard.bytes:,}. {REMEDY}"
        )
    return Stamp(found.st_ino, found.st_mtime_ns, found.st_ctime_ns)


def check_sum(whole: bytes | memoryview, shard: Shard, place: str) -> None:
    (digest := xxhash.xxh3_64()).update(whole)  # this way it gives up the GIL
    if (found := digest.hexdigest()) != shard.checksum:
        raise StorageError(
            f"Shard {place} is damaged: it has checksum {found}, and the manifest says"
            f" {shard.checksum}. {REMEDY}"
        )


def decode(whole: pa.Buffer, shard: Shard, fields: Sequence[Field], place: str) -> Batch:
    """The values in a shard's bytes; views, where they are stored in full."""
    batch, dictionaries = _stored(whole, shard, fields, place)
    _check_codes(batch, dictionaries, place)
    for name, dictionary in dictionaries.items():
        column = batch[name]
        values = dictionary[values_of(column)]
        batch[name] = Ragged(values, column.offsets) if isinstance(column, Ragged) else values
    return batch


def values_of(column: Column) -> np.ndarray:
    return column.values if isinstance(column, Ragged) else column


def _check_codes(batch: Batch, dictionaries: Mapping[str, np.ndarray], place: str) -> None:
    for name, dictionary in dictionaries.items():
        if (code := values_of(batch[name]).max(initial=0)) >= len(dictionary):
            raise StorageError(
                f"Shard {place} is damaged: field {name!r} has the code {code}, and only"
                f" {len(dictionary):,} values. {REMEDY}"
            )


def _stored(
    whole: pa.Buffer, shard: Shard, fields: Sequence[Field], place: str
) -> tuple[Batch, dict[str, np.ndarray]]:
    """Views of the columns as they lie in a shard's bytes, and of their dictionaries."""

    def refuse(finding: object) -> StorageError:
        return StorageError(f"Shard {place} is damaged or has been replaced: {finding}. {REMEDY}")

    try:
        reader = pa.ipc.open_file(whole, options=pa.ipc.IpcReadOptions(use_threads=False))
        found = (reader.schema.metadata or {}).get(_ID_KEY, b"none").decode(errors="replace")
        if found != shard.id:
            raise refuse(f"its id is {found!r}, and the manifest says {shard.id!r}")
        codings = [shard.coding(field) for field in fields]
        widths = [coding.width if coding else 0 for coding in codings]
        schema = pa.schema(
            [(f.name, _arrow_type(f, w)) for f, w in zip(fields, widths, strict=True)]
        )
        if reader.num_record_batches != 1 or not reader.schema.equals(schema):
            raise refuse("its columns are not the manifest's fields")
        batch = reader.get_batch(0)
        if batch.num_rows != shard.rows:
            raise refuse(f"it has {batch.num_rows:,} rows, and the manifest says {shard.rows:,}")
        batch.validate()
        columns, dictionaries = {}, {}
        for field, coding, array in zip(fields, codings, batch.columns, strict=True):
            columns[field.name] = _from_arrow(field, array, coding)
            while coding and not pa.types.is_dictionary(array.type):
                array = array.values
            if coding:
                if len(array.dictionary) != coding.size:
                    raise refuse(f"the dictionary of field {field.name!r} is not the manifest's")
                buffer = array.dictionary.buffers()[1]
                dictionaries[field.name] = np.frombuffer(buffer, field.dtype, coding.size)
                if buffer.address % field.dtype.itemsize:
                    raise refuse(f"the dictionary of field {field.name!r} is not aligned")
        return columns, dictionaries
    except StorageError:
        raise
    except (OSError, ValueError, pa.ArrowException) as error:
        raise refuse(error) from None


def _arrow_type(field: Field, width: int) -> pa.DataType:
    if field.bytes_type is not None:
        return field.bytes_type
    # Arrow packs booleans into bits, which cannot be mapped as an array.
    item = pa.uint8() if field.type == "bool" else pa.from_numpy_dtype(field.dtype)
    if width:
        item = pa.dictionary(pa.from_numpy_dtype(np.dtype(f"u{width}")), item)
    if field.shape:
        item = pa.list_(item, math.prod(field.shape))
    return item if field.dense else pa.large_list(item)


def _to_arrow(field: Field, column: Column, coded: Coded | None) -> pa.Array:
    kind = _arrow_type(field, coded.codes.itemsize if coded else 0)
    if not isinstance(column, Ragged):
        return _items_to_arrow(kind, column, coded)
    buffers = [None, pa.py_buffer(column.offsets)]
    if field.bytes_type is not None:
        return pa.Array.from_buffers(kind, len(column), [*buffers, pa.py_buffer(column.values)])
    items = _items_to_arrow(kind.value_type, column.values, coded)
    return pa.Array.from_buffers(kind, len(column), buffers, children=[items])


def _items_to_arrow(kind: pa.DataType, items: np.ndarray, coded: Coded | None) -> pa.Array:
    if pa.types.is_fixed_size_list(kind):
        flat = _items_to_arrow(kind.value_type, items.reshape(-1), coded)
        return pa.Array.from_buffers(kind, len(items), [None], children=[flat])
    if coded:
        buffers = [None, pa.py_buffer(coded.codes)]
        return pa.DictionaryArray.from_buffers(
            kind, len(items), buffers, as_arrow(coded.dictionary)
        )
    present = None
    if items.dtype.kind == "M":  # other readers see NaT as null; the value stays for ours
        present = pa.py_buffer(np.packbits(~np.isnat(items), bitorder="little"))
    return pa.Array.from_buffers(kind, len(items), [present, pa.py_buffer(as_bytes(items))])


def _from_arrow(field: Field, array: pa.Array, coding: Coding | None) -> Column:
    buffers, dtype = array.buffers(), f"u{coding.width}" if coding else field.dtype
    offsets = None if field.dense else np.frombuffer(buffers[1], np.int64, len(array) + 1)
    items = len(array) if offsets is None else int(offsets[-1])
    values = np.frombuffer(buffers[-1] or b"", dtype, items * math.prod(field.shape))
    values = values.reshape(items, *field.shape)
    return values if offsets is None else Ragged(values, offsets)


class _Checksummed:
    """A file for pyarrow to write to, which hashes what passes."""

    closed = False

    def __init__(self, file: BinaryIO) -> None:
        self.file, self.size, self.digest = file, 0, xxhash.xxh3_64()

    def write(self, data: bytes) -> int:
        self.digest.update(data)
        self.file.write(data)
        self.size += len(data)
        return len(data)


class Maps:
    """Some of a split's shards, mapped. A map stays for as long as this object does."""

    def __init__(
        self,
        shards: Sequence[Shard],
        fields: Sequence[Field],
        map_shard: Callable[[Shard], MappedShard],
    ) -> None:
        self.shards, self._map_shard = shards, map_shard
        self.mapped: dict[int, MappedShard] = {}
        #: Those of them that have yet to pass their checksum.
        self.unchecked: set[int] = set()
        #: For each dense field, where in memory each mapped shard's rows start.
        self.addresses = {f.name: np.zeros(len(shards), np.int64) for f in fields if f.dense}
        #: For each other field and mapped shard: where its offsets and values start, and its items.
        self.ragged = {f.name: np.zeros((len(shards), 3), np.int64) for f in fields if not f.dense}
        #: For each field that a mapped shard holds as codes, a row for each shard: see `WIDTH`.
        self.codings: dict[str, np.ndarray] = {}
        self._lock = threading.Lock()
        # A shuffle's runs each ask about all shards, and listing them costs as much as the check.
        self._last_checked: tuple[list[int], list[memoryview], str] = [], [], ""

    def open(self, numbers: Sequence[int]) -> None:
        for number in numbers:
            if number not in self.mapped:
                self._add(number, self._map_shard(self.shards[number]))

    def check_files(self, numbers: Sequence[int]) -> None:
        """Raise if a mapped file is gone or no longer its shard."""
        for number in numbers:
            shard, mapped = self.shards[number], self.mapped[number]
            if checked_stamp(mapped.path, shard) != mapped.stamp:
                mapped.stamp = self._map_shard(shard).stamp

    def check_ids(self, numbers: Sequence[int]) -> None:
        """Raise if a mapped file was cut or rewritten in place, which could end in SIGBUS."""
        if not _KERNEL_READS or self._ids_match(numbers):
            return
        number = next((number for number in numbers if not self._ids_match([number])), numbers[0])
        path = self.mapped[number].path
        checked_stamp(path, self.shards[number])
        raise StorageError(f"Shard {path} was overwritten while it was in use. {REMEDY}")

    def ends_are_whole(self, numbers: Sequence[int]) -> bool:
        """A file that has lost only a few bytes keeps its id, but then ends in zeros."""
        ends = [self.mapped[number].end for number in numbers]
        return _KERNEL_READS and _read_by_kernel(ends) == _ARROW_END * len(ends)

    def _ids_match(self, numbers: Sequence[int]) -> bool:
        asked, pieces, ids = self._last_checked
        if (numbers := list(numbers)) != asked:
            pieces = [self.mapped[number].footer_id for number in numbers]
            ids = "".join([self.shards[number].id for number in numbers])
            self._last_checked = numbers, pieces, ids
        return _read_by_kernel(pieces) == ids

    def _add(self, number: int, mapped: MappedShard) -> None:
        with self._lock:
            if number in self.mapped:  # another thread came first, and may be reading its map
                return
            for name, column in mapped.columns.items():
                if isinstance(column, np.ndarray):
                    self.addresses[name][number] = column.ctypes.data
                else:
                    places = column.offsets.ctypes.data, column.values.ctypes.data
                    self.ragged[name][number] = *places, len(column.values)
            for each in self.shards[number].codes:
                if each.field not in self.codings:
                    self.codings[each.field] = np.zeros((len(self.shards), len(CODING)), np.int64)
                series = xxhash.xxh3_64_intdigest(each.series.encode(), each.width) >> 1
                place = mapped.dictionaries[each.field].ctypes.data
                divided = DIVIDED.get(each.series, (0, False))
                self.codings[each.field][number] = each.width, each.size, series, place, *divided
            self.unchecked.add(number)
            self.mapped[number] = mapped


def _read_by_kernel(pieces: list[memoryview]) -> str:
    """What these pieces of maps hold; less than all of it, if a page has been lost.

    Touching a page that was cut from its file raises SIGBUS. The kernel, when it copies the same
    page into a pipe, gives an error code instead. That takes a few calls for any number of shards,
    where `stat` would give up the GIL once for each.
    """
    outlet, inlet = os.pipe()
    found = []
    try:
        with suppress(OSError):
            for start in range(0, len(pieces), _PIECES_PER_WRITE):
                count = os.writev(inlet, pieces[start : start + _PIECES_PER_WRITE])
                found.append(os.read(outlet, count))
    finally:
        os.close(outlet)
        os.close(inlet)
    return b"".join(found).decode("latin-1")
