"""Ways to make a batch from a list of samples, for `collate_fn=` of our loader or torch's."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from numbers import Real
from typing import Any, TypeAlias

import numpy as np
import torch
from torch.utils.data import default_collate

from shardload._base.errors import UsageError, whole_number
from shardload._base.text import listing
from shardload._device.dense import as_bits
from shardload._device.transfer import Transfer
from shardload._store.fields import MISSING_CLASS, offsets_of

__all__ = ["Padded", "flat", "lists", "padded", "stack"]
TOKENS, LABELS, POSITIONS, MASK = "input_ids", "labels", "position_ids", "attention_mask"
#: Where each of a batch's documents begins and the last one ends, and the longest one's length.
Bounds: TypeAlias = tuple[torch.Tensor, int]


def stack(samples: Sequence[Any]) -> Any:
    """Stack each field along a new first dimension, as torch does; tuples stay tuples.

    >>> shardload.collate.stack([(torch.zeros(1), 7), (torch.ones(1), 8)])[1]
    tensor([7, 8])
    """
    batch = default_collate(list(samples))
    return tuple(batch) if type(samples[0]) is tuple else batch


def lists(samples: Sequence[Any]) -> Any:
    """Make one list per field, as detection models take.

    >>> shardload.collate.lists([("a", 1), ("b", 2)])
    (['a', 'b'], [1, 2])
    """
    if isinstance(samples[0], Mapping):
        return {key: _listed([sample[key] for sample in samples]) for key in samples[0]}
    if isinstance(samples[0], tuple | list):
        return tuple(_listed(field) for field in zip(*samples, strict=True))
    return list(samples)


def padded(samples: Sequence[Any], value: float = 0) -> Any:
    """Like `stack`, but first fill each tensor with `value` up to its field's largest shape.

    Filling comes after the data in every dimension, so coordinates keep their meaning. Dicts
    are padded key by key, and integer `labels` beside `input_ids` with -100. Use
    `functools.partial` for another `value`.

    >>> shardload.collate.padded([torch.tensor([7, 8]), torch.tensor([9])]).tolist()
    [[7, 8], [9, 0]]
    """
    first = samples[0]
    if isinstance(first, Mapping):
        columns = {key: [sample[key] for sample in samples] for key in first}
        labels = [*map(_as_tensor, columns.get(LABELS, ()))] if TOKENS in first else []
        if all(map(_has_rows, labels)) and _hold_integers(labels):
            columns[LABELS] = list(padded(_signed(labels), MISSING_CLASS))
        return {key: padded(column, value) for key, column in columns.items()}
    if isinstance(first, tuple):
        return tuple(padded(field, value) for field in zip(*samples, strict=True))
    if isinstance(first, list) and not all(isinstance(item, int | float) for item in first):
        return [padded(field, value) for field in zip(*samples, strict=True)]
    if not isinstance(first, torch.Tensor | np.ndarray | list):
        return default_collate(list(samples))
    tensors = [torch.as_tensor(sample) for sample in samples]
    if len(ranks := {tensor.ndim for tensor in tensors}) > 1:
        raise UsageError(f"Cannot pad tensors of {sorted(ranks)} dimensions into one; use lists.")
    largest = [max(sizes) for sizes in zip(*(tensor.shape for tensor in tensors), strict=True)]
    # An empty list has no type of its own.
    dtype = reduce(
        torch.promote_types, {t.dtype for t in tensors if t.numel()} or [tensors[0].dtype]
    )
    if not can_hold(dtype, value) and len({tensor.shape for tensor in tensors}) > 1:
        raise UsageError(
            f"A field of {dtype} cannot hold the pad value {value}."
            " Store it in a wider type, or give each field its own value with collate.Padded."
        )
    value = value if can_hold(dtype, value) else 0  # nothing is padded
    batch = max(tensors, key=torch.numel).new_full((len(tensors), *largest), value, dtype=dtype)
    for slot, tensor in zip(batch, tensors, strict=True):
        slot[tuple(map(slice, tensor.shape))] = tensor
    return batch


def flat(samples: Sequence[Any]) -> dict[str, Any]:
    """Join packs or ragged samples into one row, with Hugging Face's keys for flash attention.

    Call the model with `use_cache=False`, or other attention lets the documents see each other.

    >>> batch = shardload.collate.flat([{"input_ids": [7, 8]}, {"input_ids": [9]}])
    >>> batch["labels"].tolist(), batch["position_ids"].tolist(), batch["cu_seq_lens_q"].tolist()
    ([[-100, 8, -100]], [[0, 1, 0]], [0, 2, 3])
    """
    if not isinstance(samples[0], Mapping):
        raise UsageError("collate.flat takes samples that are dicts. Use ds.as_dict().")
    names = list(samples[0])
    columns = [[_as_tensor(sample[name]) for sample in samples] for name in names]
    return flatten(columns, names)


def refuse_padding(masks: Any) -> None:
    """Takes the values of several samples' masks, which are dropped where those are joined."""
    if (masks == 0).any() and (masks == 1).any():
        raise UsageError(
            f"The {MASK} of these samples has zeros, so they are padded, and a model would learn"
            " the padding as tokens. Tokenize with padding=False."
        )


def flatten(columns: Sequence[Any], names: Sequence[str]) -> dict[str, Any]:
    """`flat`, from a batch's fields. After those of packs may come their `Bounds`."""
    batch = dict(zip(names, columns, strict=False))
    masks = (x for x in batch.pop(MASK, ()) if _has_rows(x) and x.shape[:-1].numel() == 1)
    if rows := [x.reshape(-1) for x in masks]:
        refuse_padding(torch.cat(rows))
    if len(columns) > len(names):
        (bounds, longest), shape = columns[-1], batch[POSITIONS].shape
        for name, values in batch.items():
            if isinstance(values, torch.Tensor) and values.shape[:2] == shape:
                batch[name] = values.reshape(1, -1, *values.shape[2:])
    else:
        bounds, longest = _join(batch)
    for name in (TOKENS, LABELS, POSITIONS):
        if isinstance(values := batch.get(name), torch.Tensor) and not values.is_floating_point():
            batch[name] = values.long()
    batch["cu_seq_lens_q"] = batch["cu_seq_lens_k"] = bounds
    batch["max_length_q"] = batch["max_length_k"] = longest
    return batch


def bounds_in(positions: torch.Tensor, sizes: Sequence[int]) -> list[Bounds]:
    """For batches of so many rows each. It waits for the device, once for all of them."""
    begins = positions == 0
    begins[:, 0] = True
    starts = np.asarray(begins.reshape(-1).nonzero().reshape(-1).cpu())
    return _bounds(starts, offsets_of(sizes) * positions.shape[1], positions.device)


def _bounds(starts: np.ndarray, edges: np.ndarray, device: torch.device) -> list[Bounds]:
    """From where the documents start, and the batches."""
    at = np.searchsorted(starts, edges)
    longest = np.maximum.reduceat(np.diff(starts, append=edges[-1]), at[:-1])
    bounds = np.insert(starts, at[1:], edges[1:]) - np.repeat(edges[:-1], counts := np.diff(at) + 1)
    pieces = Transfer(device).send(bounds.astype(np.int32)).unsafe_split_with_sizes(counts.tolist())
    return list(zip(pieces, longest.tolist(), strict=True))


def _join(batch: dict[str, Any]) -> Bounds:
    """The fields that have a value for each token. The others keep one for each sample."""
    lengths = {k: [*map(len, column)] for k, column in batch.items() if _has_rows(column[0])}
    ragged = [name for name in lengths if isinstance(batch[name], list)]
    first = next((x for x in (POSITIONS, TOKENS, *ragged, *lengths) if x in lengths), "")
    if not any(own := lengths.get(first, [])):
        raise UsageError(f"collate.flat found no tokens in a batch of {listing(list(batch))}.")
    if lengths.get(LABELS, own) != own:
        raise UsageError(f"collate.flat needs as many {LABELS} in each sample as {first}.")
    for name, column in batch.items():
        if lengths.get(name) == own and (name in ragged or first not in ragged or name == LABELS):
            batch[name] = torch.cat(list(column))[None]
        elif isinstance(column, list) and len({*lengths.get(name, ())}) < 2:
            batch[name] = _stacked(column)
    edges, send = offsets_of(own), Transfer(batch[first].device).send
    starts = np.unique(edges)[:-1]
    if POSITIONS in batch:  # as packs have them
        starts = np.union1d(starts, np.asarray((batch[POSITIONS][0] == 0).nonzero().cpu()))
    else:
        batch[POSITIONS] = send(np.arange(edges[-1]) - np.repeat(edges[:-1], own))[None]
        if TOKENS in batch:
            batch.setdefault(LABELS, batch[TOKENS])
    if LABELS in batch and (LABELS in lengths or batch[LABELS] is batch.get(TOKENS)):
        labels = batch[LABELS] if batch[LABELS].is_floating_point() else batch[LABELS].long()
        batch[LABELS] = labels.index_fill(1, send(starts), MISSING_CLASS)
    return _bounds(starts, edges[[0, -1]], batch[first].device)[0]


def _listed(field: Sequence[Any]) -> list[Any]:
    """A field that `Views` made has a list for each view."""
    if getattr(field[0], "per_view", False):
        return type(field[0])(map(list, zip(*field, strict=True)))
    return list(field)


@dataclass(frozen=True, eq=False)
class Padded:
    """A `collate_fn` that fills sequences at their ends up to one length, and stacks them.

    `values` is one number, a list by position, or a dict by field name or position; others get 0.
    `labels` of integers get -100, unless they have a value of their own.
    With `mask`, a last part (`attention_mask` in a dict) is True where the first ragged field has
    its own values. Lengths are rounded up to a `multiple`.

    >>> pad = shardload.collate.Padded({"ids": -1}, mask=True)
    >>> batch = pad([{"ids": [7, 8]}, {"ids": [9]}])
    >>> batch["ids"].tolist(), batch["attention_mask"].tolist()
    ([[7, 8], [9, -1]], [[True, True], [True, False]])
    """

    values: float | Sequence[float] | Mapping[str | int, float] = 0
    mask: bool = False
    multiple: int = 1

    def __post_init__(self) -> None:
        whole_number(self.multiple, "multiple", least=1)
        if not all(isinstance(value, Real) for value in _by_key(self.values, 1).values()):
            raise UsageError(
                f"values is {self.values!r:.60}; expected numbers to pad with, as in"
                " collate_fn=Padded(0)."
            )

    def __call__(self, samples: Sequence[Any]) -> Any:
        first, names, alone = samples[0], [], False
        if isinstance(first, Mapping):
            names = list(first)
            columns = [[sample[name] for sample in samples] for name in names]
        elif alone := not isinstance(first, tuple) and not _holds_fields(first):
            columns = [list(samples)]
        else:
            columns = [*map(list, zip(*samples, strict=True))]
        columns = [[*map(_as_tensor, column)] for column in columns]
        ragged = _guess_ragged(self, columns, names)
        columns = [x if n in ragged else _stacked(x) for n, x in enumerate(columns)]
        (batch,) = _padded(self, [columns], ragged, names, keyed=bool(names))
        return batch[0] if alone and not self.mask else batch


def pad(how: Padded, step: Sequence[Sequence[Any]], names: Sequence[Any], keyed: bool) -> list[Any]:
    """Each device's batch, from its fields, of which the ragged ones are lists."""
    batches = [[[*map(_as_tensor, x)] if type(x) is list else x for x in each] for each in step]
    first: list[Any] = batches[0]
    ragged = {n for n, x in enumerate(first) if type(x) is list and _has_rows(x[0])}
    if how.mask and not ragged:  # tokens that all have one length are stored as arrays
        guessed = _guess_ragged(how, first, names)
        ragged = {n for n in guessed if first[n].ndim == 2 and not first[n].is_floating_point()}
    return _padded(how, batches, ragged, names, keyed)


def can_hold(dtype: torch.dtype, value: float) -> bool:
    if dtype.is_floating_point or dtype.is_complex or value in (0, 1):
        return True
    bounds = None if dtype == torch.bool else torch.iinfo(dtype)
    return bounds is not None and not value % 1 and bounds.min <= value <= bounds.max


def _guess_ragged(how: Padded, columns: Sequence[Any], names: Sequence[Any]) -> set[int]:
    """Samples alone do not show it, if they happen to have one length."""
    lengths = {
        n: [*map(len, column)]
        for n, column in enumerate(columns)
        if _has_rows(column[0]) and not hasattr(column, "per_view")
    }
    named = how.values if isinstance(how.values, Mapping) else ()
    sure = [n for n in lengths if len({*lengths[n]}) > 1 or n in named or _name(names, n) in named]
    sure = sure or sorted(lengths, key=lambda n: columns[n][0].is_floating_point())[:1]
    return {n for n in lengths if any(lengths[n] == lengths[other] for other in sure)}


def _padded(
    how: Padded, batches: list[list[Any]], ragged: set[int], names: Sequence[Any], keyed: bool
) -> list[Any]:
    """All to one length, since the devices' labels and outputs are joined."""
    values = pad_values(how, names, len(batches[0]))
    adds_mask = how.mask and not (keyed and MASK in names)
    if adds_mask and not ragged:
        raise UsageError("Padded(mask=True) needs a field of varying length, and found none.")
    for place in sorted(ragged):
        if _are_labels(how, names, place, (x for batch in batches for x in batch[place])):
            values[place] = MISSING_CLASS  # or the loss would count the padding
            for batch in batches:
                batch[place] = _signed(batch[place])
        lengths = [np.array([len(sample) for sample in batch[place]]) for batch in batches]
        width = -(-max(map(np.max, lengths)) // how.multiple) * how.multiple
        for batch, own in zip(batches, lengths, strict=True):
            filled = np.arange(width) < own[:, None]
            batch[place] = _filled(list(batch[place]), filled, values[place], _name(names, place))
            if adds_mask and place == min(ragged):
                batch.append(Transfer(batch[place].device).send(filled))
    return [dict(zip([*names, MASK], x, strict=False)) if keyed else tuple(x) for x in batches]


def _are_labels(how: Padded, names: Sequence[Any], place: int, rows: Iterable[Any]) -> bool:
    """Of integers, and with no value of their own to pad with."""
    keys = () if isinstance(how.values, Real) else _by_key(how.values, len(names))
    if _name(names, place) != LABELS or not {LABELS, place, place - len(names)}.isdisjoint(keys):
        return False
    return _hold_integers(rows)


def _hold_integers(rows: Iterable[torch.Tensor]) -> bool:
    return any(not row.is_floating_point() and row.dtype != torch.bool for row in rows)


def _signed(rows: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    return [row if row.is_signed() else row.long() for row in rows]


def _by_key(values: Any, count: int) -> dict[Any, Any]:
    if isinstance(values, Mapping):
        return dict(values)
    return dict(enumerate(values if isinstance(values, list | tuple) else [values] * count))


def pad_values(how: Padded, names: Sequence[Any], count: int) -> list[float]:
    values: list[float] = [0] * count
    for key, value in _by_key(how.values, count).items():
        if key not in names and not (type(key) is int and -count <= key < count):
            known = listing(names) if any(names) else f"known by position, from 0 to {count - 1}"
            raise UsageError(f"Padded has a value for field {key!r}, but the fields are {known}.")
        values[names.index(key) if key in names else key] = value
    if MASK in names and isinstance(how.values, Real):  # the data set's own
        values[names.index(MASK)] = 0
    return values


def _filled(samples: list[torch.Tensor], filled: np.ndarray, value: float, name: Any) -> Any:
    """In a few calls, however many samples there are."""
    if len(shapes := {sample.shape[1:] for sample in samples}) > 1:
        raise UsageError(
            f"Padded fills along the first dimension, and field {name!r} differs in others too."
            " Use collate.padded."
        )
    rows, (shape,) = torch.cat(samples), shapes
    if rows.shape == (0,) and rows.dtype == torch.bool:  # Python's empty lists have no type
        rows = rows.long()
    if not can_hold(rows.dtype, value):
        raise UsageError(
            f"Field {name!r} is {rows.dtype}, which cannot hold the pad value {value}. Store it in"
            " a wider type, or pad with another value."
        )
    batch = rows.new_full((filled.size, *shape), value)
    as_bits(batch).index_copy_(0, Transfer(rows.device).send(np.flatnonzero(filled)), as_bits(rows))
    return batch.view(*filled.shape, *shape)


def _as_tensor(value: Any) -> Any:
    if isinstance(value, list) and not value:
        return torch.empty(0, dtype=torch.bool)  # which joins any other type without changing it
    return torch.as_tensor(value) if _is_numbers(value) or isinstance(value, np.ndarray) else value


def _is_numbers(value: Any) -> bool:
    """A list of numbers, or of equal rows of them, such as a tokenizer's offsets."""
    if not isinstance(value, list):
        return False
    if all(isinstance(row, list | tuple) and len(row) == len(value[0]) for row in value):
        value = [number for row in value for number in row]
    return all(isinstance(item, Real) for item in value)


def _holds_fields(sample: Any) -> bool:
    """As torch's loader takes `[x, y]`."""
    return isinstance(sample, list) and not _is_numbers(sample)


def _has_rows(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.ndim > 0


def _stacked(column: list[Any]) -> Any:
    """Lists of words stay with their samples. torch would transpose them, or fail."""
    return column if any(isinstance(value, list) for value in column) else default_collate(column)


def _name(names: Sequence[Any], place: int) -> Any:
    return names[place] if names and names[place] else place
