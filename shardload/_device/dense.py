"""The host's way to read fields of one shape: from the maps straight into the batch's tensors."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch

from shardload._base.memory import fresh
from shardload._device.dictionaries import dictionaries_on
from shardload._device.kernels.gather import expand
from shardload._device.transfer import STAGE_BYTES, Tilewise, Transfer, tile_values
from shardload._store.copying import Located, copy_by_address
from shardload._store.fields import Field
from shardload._store.reader import SplitReader
from shardload._store.rows import Rows
from shardload._store.shard import CODING
from shardload._store.values import Copier, Decoding, Found, copy_values

_WORDS = torch.int64, torch.int32, torch.int16, torch.uint8
_WHOLE_BYTES = 1 << 20  # a field that has no more is not worth a call for each piece


def read_dense(
    view: Rows, fields: Sequence[Field], indices: np.ndarray, to: Transfer
) -> list[torch.Tensor]:
    columns, steps = _to_fill(fields, len(indices), to)
    fills = [partial(_fill, view.reader, *each, to) for each in zip(fields, steps, strict=True)]
    view.reader.read_into([*map(as_bits, columns)], fields, view.rows_of(indices), fills)
    return [column.to(to.device) for column in columns]


def read_piecewise(
    view: Rows, fields: Sequence[Field], indices: np.ndarray, pieces: Sequence[slice], to: Transfer
) -> Iterator[list[torch.Tensor]]:
    """Onto the CPU, each piece when it is asked for. The rows are looked up only once."""

    def pieces_of(field: Field, step: Tilewise | None) -> Iterator[torch.Tensor]:
        fill = _host_filler(Found.of(rows, field), field, math.prod(field.shape), step, to)
        if len(indices) * field.item_bytes <= _WHOLE_BYTES:
            whole = fill(_empty(field, step, len(indices), to), 0)
            yield from whole.unsafe_split_with_sizes([x.stop - x.start for x in pieces])
        else:
            yield from (fill(_empty(field, step, x.stop - x.start, to), x.start) for x in pieces)

    rows, copying = view.reader.located_for_later(fields, view.rows_of(indices))
    columns = [*map(pieces_of, fields, _steps(fields, to))]
    for piece in pieces:
        with copying(piece):
            filled = [*map(next, columns)]
        yield filled


def read_joined(
    parts: Sequence[tuple[Rows, Sequence[Field], Any, np.ndarray]], count: int, to: Transfer
) -> list[torch.Tensor]:
    """From several splits in one copy. Each has its places in the batch, and its own indices."""
    columns, steps = _to_fill(parts[0][1], count, to)
    with ExitStack() as reading:
        located = [
            reading.enter_context(view.reader.located(own, view.rows_of(indices)))
            for view, own, _, indices in parts
        ]
        for number, (column, step) in enumerate(zip(columns, steps, strict=True)):
            pieces = [
                (view.reader, own[number], rows, places)
                for (view, own, places, _), rows in zip(parts, located, strict=True)
            ]
            _copy(pieces, step, to, column)
    return [column.to(to.device) for column in columns]


def read_span(
    view: Rows, field: Field, starts: np.ndarray, length: int, to: Transfer
) -> torch.Tensor:
    """From each start, `length` rows that are stored in a row: one copy, unless a shard ends."""
    reader, rows = view.reader, view.rows_of(starts)
    column = to.empty((len(rows), length, *field.shape), tensor_type(field))
    is_cut = rows + length > reader.starts[1:][reader.shards_of(rows)]
    if len(cut := np.flatnonzero(is_cut)) < len(rows):
        firsts = np.where(is_cut, rows[is_cut.argmin()], rows)  # a whole one stands in for now
        reader.read_into(
            [as_bits(column)], [field], firsts, [partial(_fill, reader, field, None, to)], length
        )
    if len(cut):
        singly = (rows[cut, None] + np.arange(length)).ravel()
        (values,) = read_dense(Rows(reader), [field], singly, to)
        as_table(column).index_copy_(0, to.send(cut), as_table(values).view(len(cut), -1))
    return column.to(to.device)


def rows_at(column: torch.Tensor, index: torch.Tensor, length: int = 1) -> torch.Tensor:
    """`length` rows from each index, end to end.

    In the widest words that divide a row: quicker for bytes, and it works for every dtype.
    """
    rows = as_table(column.contiguous())
    rows = rows.view(next(word for word in _WORDS if rows.shape[1] % word.itemsize == 0))
    count, width = rows.shape
    spans = rows.as_strided((count - length + 1, length * width), (width, 1))
    picked = spans.index_select(0, index).view(column.dtype)
    return picked.view(len(index) * length, *column.shape[1:])


def tensor_type(field: Field) -> torch.dtype:
    """Dates become microseconds since 1970."""
    return torch.int64 if field.dtype.kind == "M" else getattr(torch, field.type)


def as_bits(values: torch.Tensor) -> torch.Tensor:
    """A view as integers of the same width, since torch cannot index every type."""
    return values.view(next(word for word in _WORDS if word.itemsize == values.itemsize))


def as_table(rows: torch.Tensor) -> torch.Tensor:
    """A view with each row's bytes."""
    return rows.view(len(rows), rows.shape[1:].numel()).view(torch.uint8)


def _to_fill(
    fields: Sequence[Field], count: int, to: Transfer
) -> tuple[list[torch.Tensor], list[Tilewise | None]]:
    """Each field's tensor, and what is done to its rows on the way there."""
    steps = _steps(fields, to)
    return [_empty(*each, count, to) for each in zip(fields, steps, strict=True)], steps


def _steps(fields: Sequence[Field], to: Transfer) -> list[Tilewise | None]:
    return [None if number else to.tilewise for number in range(len(fields))]


def _empty(field: Field, step: Tilewise | None, count: int, to: Transfer) -> torch.Tensor:
    return to.empty((count, *field.shape), step.dtype if step else tensor_type(field))


def _fill(
    reader: SplitReader,
    field: Field,
    step: Tilewise | None,
    to: Transfer,
    rows: Located,
    out: torch.Tensor,
) -> None:
    values = out.view(step.dtype if step else tensor_type(field))
    _copy([(reader, field, rows, slice(None))], step, to, values)


def _copy(
    pieces: Sequence[tuple[SplitReader, Field, Located, Any]],
    step: Tilewise | None,
    to: Transfer,
    out: torch.Tensor,
) -> None:
    """Each piece has some rows of one split's field, and their places in `out`."""
    field, each = pieces[0][1], [Found.of(rows, field) for _, field, rows, _ in pieces]
    found = each[0] if len(each) == 1 else _joined(each, [piece[3] for piece in pieces], len(out))
    if not out.is_cuda:
        _host_filler(found, field, out.shape[1:].numel(), step, to)(out, 0)
        return
    if found.codings is None:
        table = as_table(out)
        return copy_by_address(found.addresses, table.shape[1], table, to.take, found.maps)
    tables = np.zeros(len(out), np.int64)
    for reader, field, rows, places in pieces:
        if field.name in reader.coded_rows:
            if not (dictionaries := dictionaries_on(to.device, reader, field)):
                return _send_values(found, field, to, out)
            tables[places] = dictionaries.tables(rows.maps, rows.shards)
    _send_codes(found, tables, to, out)


def _joined(pieces: Sequence[Found], places: Sequence[Any], count: int) -> Found:
    addresses, coded = np.empty(count, np.int64), any(each.codings is not None for each in pieces)
    codings = np.zeros((count, len(CODING)), np.int64) if coded else None
    for each, own in zip(pieces, places, strict=True):
        addresses[own] = each.addresses
        if codings is not None and each.codings is not None:
            codings[own] = each.codings
    return Found(addresses, codings, pieces[0].dtype, [each.maps[0] for each in pieces])


def _host_filler(
    found: Found, field: Field, count: int, step: Tilewise | None, to: Transfer
) -> Callable[[torch.Tensor, int], torch.Tensor]:
    """It fills a tensor with the rows from some place on, `count` values from each."""
    stored = tensor_type(field)

    def as_samples(values: np.ndarray) -> torch.Tensor:
        """With NumPy's views, since even making one of torch's hands over the GIL."""
        samples = torch.from_numpy(values.reshape(-1, *field.shape))
        return samples.view(stored) if field.type == "bfloat16" else samples

    def finish(values: np.ndarray, part: np.ndarray) -> None:
        assert step
        source = as_samples(values)
        step.apply(source, source if part is values else as_samples(part))

    def fill(out: torch.Tensor, first: int) -> torch.Tensor:
        values = (as_bits(out) if out.dtype is torch.bfloat16 else out).numpy().reshape(-1, count)
        copier.fill(values.view(field.dtype) if out.dtype is stored else values, first)
        return out

    copier = Copier(
        found, count, to.take, _TorchDecoding(), tile_values(), finish if step else None
    )
    return fill


class _TorchDecoding(Decoding):
    """Unlike NumPy and Arrow, torch works on all of the thread's cores."""

    def largest(self, codes: np.ndarray) -> int:
        return int(torch.from_numpy(codes).amax() if codes.itemsize == 1 else codes.max())

    def divided(self, numbers: np.ndarray, divisor: int, spare: np.ndarray) -> np.ndarray:
        values = torch.from_numpy(spare).copy_(torch.from_numpy(numbers))
        if divisor > 1:
            values.div_(divisor)
        return spare

    def looked_up(self, codes: np.ndarray, bits: np.ndarray, spare: np.ndarray) -> np.ndarray:
        if torch.get_num_threads() == 1:  # there Arrow is the quicker
            return super().looked_up(codes, bits, spare)
        index = torch.from_numpy(fresh(codes.shape, np.dtype(np.int64)))
        table, out = torch.from_numpy(bits), torch.from_numpy(spare.view(bits.dtype))
        torch.gather(table.expand(len(codes), -1), 1, index.copy_(torch.from_numpy(codes)), out=out)
        return spare


def _send_codes(found: Found, tables: np.ndarray, to: Transfer, out: torch.Tensor) -> None:
    """Each row crosses the link as it is stored, together with the others of its width."""
    widths, count = tables & 3, out.numel() // len(tables)
    where, counts, sent = np.stack([tables, tables]), np.bincount(widths), []
    for width in np.flatnonzero(counts).tolist():
        some, size = np.flatnonzero(widths == width), count * (width or out.itemsize)
        sent.append(rows := to.empty((len(some), size), torch.uint8))
        copy_by_address(found.addresses[some], size, rows, to.take, found.maps)
        where[0, some] = rows.data_ptr() + size * np.arange(len(some))
    addresses, entries = to.send(where).unbind()
    expand(addresses, entries, out, int(counts.argmax()), local=True)


def _send_values(found: Found, field: Field, to: Transfer, out: torch.Tensor) -> None:
    """For a GPU that cannot look codes up."""
    table = as_table(out)
    step = max(1, STAGE_BYTES // table.shape[1])
    for start in range(0, len(table), step):
        part = table[start : start + step]
        values = np.empty(part.shape, np.uint8)
        copy_values(found[start : start + step], values.view(field.dtype), to.take)
        part.copy_(to.send(values))
