"""`ds.pack`: samples that hold several of its parent's, end to end."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
import xxhash

from shardload._base.errors import UsageError, choice, whole_number
from shardload._base.text import listing, plural
from shardload._device.dense import as_bits, tensor_type
from shardload._device.transfer import Transfer
from shardload._order.packing import Packing, packed, ranges
from shardload._store.fields import MISSING_CLASS, Field, Ragged, offsets_of
from shardload._views.added import Array
from shardload._views.measures import lengths_of
from shardload._views.parts import Part, Values
from shardload._views.shards import Shards
from shardload._views.source import FoundField, Holder, Source, View, check_range, identity_of
from shardload.collate import LABELS, MASK, POSITIONS, Padded, can_hold, pad_values, refuse_padding

_COMPARED_AT_ONCE = 1 << 20


def packs_of(
    parent: Source, fields: Mapping[str, Field], length: int, pad: Any, overlong: str
) -> Packs:
    length = whole_number(length, "length", least=1)
    overlong = choice(overlong, "overlong", ("refuse", "split", "cut"))
    if MASK in (names := [part.name for part in parent.parts]):
        _refuse_if_padded(parent)
    pads = dict(zip(names, pad_values(Padded(pad), names, len(names)), strict=True))
    # With a mask of ones, a model would let a pack's documents attend to each other.
    plain = (x for x in parent.parts if x.role == "plain" and not x.placement)
    ragged = [x.name for x in plain if x.shape is None and x.name in fields]
    ragged = [x for x in ragged if x not in (MASK, POSITIONS)]
    if not (lists := {x: fields[x] for x in ragged if fields[x].kind == "list"}):
        raise UsageError(
            f"pack needs a field of lists that differ in length, and these samples have only"
            f" {listing(names)}. Tokenize text first. For one stream of tokens, use windows()."
        )
    if shaped := [x.name for x in parent.parts if x.shaped and x.name in lists]:
        raise UsageError(f"Field {shaped[0]!r} is no list of tokens. Leave it out with select().")
    pads[LABELS] = MISSING_CLASS
    for name, field in lists.items():
        if not can_hold(_delivered(field), pads[name]):
            raise UsageError(f"Field {name!r} is {field.type}, which cannot hold {pads[name]}.")
    lengths = _common_lengths(parent, list(lists))
    if overlong == "refuse" and len(long := np.flatnonzero(lengths > length)):
        raise UsageError(
            f"Sample {long[0]} has {lengths[long[0]]:,} tokens, and a pack {length:,}. That goes"
            f" for {plural(len(long), 'sample')}, with up to {lengths.max():,}. Pass"
            ' overlong="split" or "cut", or leave them out with subset().'
        )
    packing = packed(lengths, length, overlong == "split")
    return Packs(parent, packing, length, lists, pads, (*lists, POSITIONS))


def _refuse_if_padded(parent: Source) -> None:
    """Packs never read the masks again, so all are read now."""
    for leaf, name, _, own in parent.locate_field(MASK, np.arange(len(parent))):
        if isinstance(leaf, Array):
            refuse_padding(leaf.values[own])
        elif isinstance(leaf, Shards) and len((field := leaf.field(name)).shape) <= field.dense:
            for batch in leaf.reader.scan([field], np.sort(leaf.view.rows_of(own))):
                masks = batch[field.name]
                refuse_padding(masks.values if isinstance(masks, Ragged) else masks)


def _common_lengths(parent: Source, names: Sequence[str]) -> np.ndarray:
    lengths = lengths_of(parent, names[0])
    for name in names[1:]:
        for start in range(0, len(lengths), _COMPARED_AT_ONCE):
            some = np.arange(start, min(start + _COMPARED_AT_ONCE, len(lengths)))
            if len(unlike := some[lengths_of(parent, name, some) != lengths[some]]):
                raise UsageError(
                    f"Fields {names[0]!r} and {name!r} differ in length in sample {unlike[0]}, so"
                    " their tokens would not line up in a pack. Leave one out with select()."
                )
    return lengths


def _delivered(field: Field) -> torch.dtype:
    """Embeddings and losses take int64, however narrowly tokens are stored."""
    return torch.int64 if field.type.startswith(("int", "uint")) else tensor_type(field)


@dataclass(eq=False)
class Packs(View):
    parent: Source
    packing: Packing
    length: int
    fields: Mapping[str, Field]
    pads: Mapping[str, float]
    names: Sequence[str]  # of its parts
    keyed: bool = True
    joins = "packs"

    def __post_init__(self) -> None:
        self.readable, self.parts = self.parent.readable, tuple(map(self._part, self.names))

    def __len__(self) -> int:
        return len(self.packing.edges) - 1

    @cached_property
    def identity(self) -> str:
        tables = self.packing.edges, self.packing.documents, self.packing.lengths
        marks = (xxhash.xxh3_64_hexdigest(table.data) for table in tables)
        return identity_of(len(self), "Packs", self.parent.identity, str(self.length), *marks)

    def read(self, indices: np.ndarray, to: Transfer) -> list[Values]:
        """The host copies the stored tokens, and the device puts each in its place."""
        check_range(indices, 0, len(self))
        spans, counts = self._spans(indices)
        lengths, ends = self.packing.lengths[spans].astype(np.int64), counts.cumsum()
        # Each pack ends with one more span, for its padding.
        sizes = np.insert(lengths, ends, self.length - np.diff(offsets_of(lengths)[np.r_[0, ends]]))
        begins, total = sizes.cumsum() - sizes, len(indices) * self.length
        span = torch.repeat_interleave(to.send(sizes), output_size=total)
        positions = torch.arange(total, device=to.device).sub_(
            to.send(begins).index_select(0, span)
        )
        columns: list[Values] = []
        latest = None
        for number, part in enumerate(self.parts):
            if part.name == POSITIONS:
                values = positions.clone() if POSITIONS in self.names[:number] else positions
            else:
                tokens, firsts = self._tokens(part.name, spans, to)
                firsts = np.insert(firsts, ends, len(tokens) - 1)
                if latest is None or not np.array_equal(firsts, latest):
                    index = to.send(latest := firsts).index_select(0, span).add_(positions)
                    index.clamp_(max=len(tokens) - 1)
                values = as_bits(tokens).index_select(0, index).view(tokens.dtype)
                if part.name == LABELS:  # or the document before would have to predict it
                    values.index_fill_(0, to.send(begins[sizes > 0]), MISSING_CLASS)
            columns.append(values.view(len(indices), *part.shape or ()))
        return columns

    def rebuilt(self, change: Callable[[Source], Source]) -> Source:
        return replace(self, parent=change(self.parent))

    def selecting(self, asked: Sequence[Any] | None, keyed: bool) -> Source:
        for name in (getattr(each, "columns", each) for each in asked or ()):
            if name not in (known := [*self.fields, POSITIONS]):
                raise UsageError(f"These packs have the fields {listing(known)}, and no {name!r}.")
        return replace(self, names=tuple(asked or self.names), keyed=keyed)

    def in_parent(self, indices: np.ndarray) -> np.ndarray:
        return self.packing.documents[self.packing.edges[indices]].astype(np.int64)

    def covered(self, indices: np.ndarray | None, name: str = "") -> list[Holder]:
        spans = slice(None) if indices is None else self._spans(indices)[0]
        return self.parent.covered(np.unique(self.packing.documents[spans]).astype(np.int64), name)

    def locate_field(self, name: str, indices: np.ndarray) -> Iterator[FoundField]:
        raise UsageError(
            "A pack holds several samples, so it has no one row, column, length or side of a split"
            " that rows were appended to. Use the data set before pack() for this."
        )

    def shard_edges(self) -> None:
        return None

    def _part(self, name: str) -> Part:
        field = self.fields.get(name, Field(name, "int64"))
        shape = self.length, *field.shape
        return Part(name, _delivered(field), shape, key=name if self.keyed else None)

    def _spans(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Those of these packs in turn, and how many each has."""
        firsts = self.packing.edges[indices]
        return ranges(firsts, counts := self.packing.edges[indices + 1] - firsts), counts

    def _tokens(self, name: str, spans: np.ndarray, to: Transfer) -> tuple[Any, np.ndarray]:
        """Those of these spans in any order, and last one for padding. Also where each span is."""
        field, documents = self.fields[name], self.packing.documents[spans].astype(np.int64)
        pieces, firsts = list[torch.Tensor](), np.empty(len(spans), np.int64)
        cuts = np.zeros((len(spans), 2), np.int64)
        cuts[:, 1] = self.packing.lengths[spans]
        if self.packing.starts is not None:
            cuts += self.packing.starts[spans, None]
        for leaf, own_name, places, own in self.parent.locate_field(name, documents):
            assert isinstance(leaf, Shards)
            wanted = [leaf.field(own_name)], leaf.view.rows_of(own)
            rows = leaf.reader.read(*wanted, to.allocate, cuts=cuts[places])[own_name]
            assert isinstance(rows, Ragged)
            firsts[places] = rows.offsets[:-1] + sum(map(len, pieces))
            values = rows.values.view(np.int64) if field.dtype.kind == "M" else rows.values
            pieces.append(to.send(values).view(tensor_type(field)).to(_delivered(field)))
        pad = torch.full(
            (1, *field.shape), self.pads[name], dtype=_delivered(field), device=to.device
        )
        return torch.cat([*pieces, pad]), firsts
