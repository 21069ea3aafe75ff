"""From a sampler's arguments and its data set to the order of any epoch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch
import xxhash

from shardload._base.errors import UsageError, warn
from shardload._base.text import show_size
from shardload._order.buckets import Keys, StepBounds, bucketed
from shardload._order.division import Division
from shardload._order.mixing import Carried, Mixing
from shardload._order.permutation import derive
from shardload._order.schedule import Costs
from shardload._order.shuffles import (
    BlockShuffle,
    FullShuffle,
    InOrder,
    Orders,
    Repeated,
    ShardShuffle,
    Shuffle,
    WeightedDraws,
)
from shardload._views import measures
from shardload._views.mix import Mix, index_count
from shardload._views.shards import Shards, only_shards, shards_in
from shardload._views.source import Moved, Source


def per_sample(values: Any, name: str, size: int, signed: bool = False) -> np.ndarray:
    if isinstance(values, torch.Tensor):
        values = values.detach().cpu().double()
    try:
        numbers = np.asarray(values, np.float64)
    except (TypeError, ValueError) as error:
        raise UsageError(f"{name} must be numbers, one for each sample: {error}.") from None
    if numbers.shape != (size,):
        raise UsageError(
            f"{name} has shape {numbers.shape}; expected one number for each of {size:,} samples."
        )
    if (wrong := np.flatnonzero(~(np.isfinite(numbers) & (signed | (numbers >= 0))))).size:
        expected = "a finite number" if signed else "a finite number, 0 or more"
        raise UsageError(f"{name}[{wrong[0]}] is {numbers[wrong[0]]}; expected {expected}.")
    return numbers


def costs_for(source: Source, balance: Any) -> Costs | None:
    if balance is None or balance is False:
        return None
    if isinstance(balance, str):
        if balance != "auto":
            raise UsageError(f'balance is {balance!r}; expected "auto", None or a cost per sample.')
        stored = all(isinstance(leaf, Shards) and leaf.has_costs for leaf in source.leaves())
        return partial(_stored_costs, source) if stored else None
    costs = per_sample(balance, "balance", index_count(source))
    return partial(
        _plain_costs, np.rint(costs / (costs.max(initial=0) or 1) * 2**32).astype(np.int64)
    )


def _stored_costs(source: Source, indices: np.ndarray) -> np.ndarray:
    costs = np.empty((len(indices), 3), np.int64)
    for leaf, places, own in source.locate(indices):
        assert isinstance(leaf, Shards)
        costs[places] = leaf.costs(own)
    return costs


def _plain_costs(extras: np.ndarray, indices: np.ndarray) -> np.ndarray:
    return np.pad(extras[indices, None], ((0, 0), (2, 0)))


def keys_for(source: Source, bucket: Any) -> tuple[Keys | None, str]:
    """Also in words, to follow those for the shuffle. Equal words mean equal keys."""
    if bucket is None or bucket is False:
        return None, ""
    if isinstance(bucket, str) or (bucket is not True and not np.ndim(bucket)):
        raise UsageError(f"bucket is {bucket!r}; expected True, None or a key for each sample.")
    if bucket is not True:
        keys = per_sample(bucket, "bucket", index_count(source), signed=True)
        return keys.take, f", in buckets by keys {xxhash.xxh3_64_hexdigest(keys.tobytes())}"
    shards = shards_in(source) if only_shards(source) else []
    if shards and all(each.photos or each.has_costs for each in shards):
        return partial(measures.per_sample, source, _ratios, ""), ", in buckets by aspect ratio"
    stored = [*map(measures.ragged_field, shards)]
    name = measures.added_ragged(source) if shards else ""
    if words := name or (stored and all(stored) and stored[0] and stored[0].name):
        return partial(measures.lengths_of, source, name), f", in buckets by length of {words}"
    raise UsageError(
        "bucket=True needs shards with photos, lists or text, whose sizes it can look up. For"
        " other data, pass a key for each sample, such as its length."
    )


def _ratios(shards: Shards, _: str, rows: np.ndarray) -> np.ndarray:
    """Width over height."""
    reader, schema = shards.reader, shards.reader.schema
    if shards.has_costs:
        sizes = np.asarray(reader.read([schema.field("size")], rows)["size"])
    else:
        from shardload._codecs.stored import Place, upright_sizes  # tables need no Pillow

        photos = next(field for field in shards.fields if field.kind == "photo")
        turns = np.asarray(reader.read([schema.field("orientation")], rows)["orientation"])
        files = reader.in_place(photos, rows)
        sizes = upright_sizes(files.views(), turns, Place(reader, rows))
    return sizes[:, 1] / sizes[:, 0]


def shuffle_for(source: Source, shuffle: Any, weights: Any, length: int) -> Shuffle:
    size, once = len(source), _once(source, shuffle)
    if length and not size:
        raise UsageError(f"num_samples is {length:,}, but the data set is empty.")
    if weights is not None:
        if shuffle == "blocks":
            raise UsageError(
                'weights= draws at random, so it cannot be used with shuffle="blocks".'
            )
        weights = per_sample(weights, "weights", size)
        if not weights.any():
            raise UsageError("weights are all 0; at least one sample needs a positive weight.")
        return WeightedDraws(weights)
    return Repeated(once, size) if length > size else once


def mixing_for(source: Source, shuffle: Any, weights: Any, length: int) -> Mixing:
    assert isinstance(source, Mix)
    if weights is not None:
        raise UsageError("A mixture has weights of its own, so leave weights= out.")
    used, starts = source.used, [0, *accumulate(map(len, source.parents))]
    mixing = Mixing(
        [source.weights[number] for number in used],
        [starts[number] for number in used],
        [Repeated(_once(source.parents[n], shuffle), len(source.parents[n])) for n in used],
        length,
    )
    if unread := [number for number, total in zip(used, mixing.totals, strict=True) if not total]:
        warn(
            f"With these weights, an epoch of {length:,} samples has none of data set {unread[0]},"
            " which is never read. Raise its weight, or num_samples."
        )
    return mixing


def _once(source: Source, shuffle: Any) -> Shuffle:
    if shuffle not in (None, False, True, "blocks"):
        raise UsageError(f'shuffle is {shuffle!r}; expected False, True or "blocks".')
    edges = source.shard_edges() if (size := len(source)) else None
    if shuffle == "blocks" and edges is not None:
        return ShardShuffle(edges)
    if shuffle == "blocks":
        row_bytes = max((each.row_bytes for each in shards_in(source)), default=1)
        return BlockShuffle.fitting(size, row_bytes)
    if shuffle:
        return FullShuffle(size)
    return InOrder(size, None if edges is None else -(-size // (len(edges) - 1)))


def warn_if_scattered(source: Source, shuffle: Any) -> None:
    """The order is the user's to choose, so we only tell."""
    if not shuffle or shuffle == "blocks" or not (shards := shards_in(source)):
        return
    size = sum(len(each) * each.stored_bytes for each in shards)
    size = min(size, size * len(source) // max(1, sum(map(len, source.leaves()))))
    reader = min((each.reader for each in shards), key=lambda reader: reader.room)
    if size > reader.room:
        warn(
            f"shuffle=True reads {show_size(size)} at random, with {show_size(reader.room)} of"
            f' {"cache" if reader.remote else "RAM"}. shuffle="blocks" would be much faster.'
        )


@dataclass(eq=False)
class Ordering:
    source: Source
    shuffle: Any
    weights: Any
    num_samples: int | None
    bucket: Any
    #: To the indices of the present, if `source` is what the data was before an append.
    moved: Moved = None

    def __post_init__(self) -> None:
        source, is_mix = self.source, isinstance(self.source, Mix)
        self.length = self.num_samples or len(source)
        make = mixing_for if is_mix else shuffle_for
        self._shuffle: Shuffle | Mixing = make(source, self.shuffle, self.weights, self.length)
        self._keys, in_buckets = keys_for(source, self.bucket)
        self.in_buckets = bool(self._keys)
        #: Equal descriptions give equal orders.
        self.description = self._shuffle.describe() + in_buckets
        self.is_random = bool(self.shuffle) or self.weights is not None
        self.varies = self.is_random or is_mix  # from epoch to epoch
        self.has_layout = self.in_buckets or is_mix

    def state(self) -> dict[str, Any]:
        return {"data": self.source.identity, "shuffle": self.description, "samples": self.length}

    def before_append(self, source: Source, identity: object) -> "Ordering | None":
        """None unless the source once had this identity."""
        old, moved = next((x for x in source.earlier() if x[0].identity == identity), (None, None))
        if old is None:
            return None

        def of_old_rows(values: Any) -> Any:
            if values is None or isinstance(values, bool):
                return values
            own = np.arange(index_count(old))
            values = per_sample(values, "", index_count(source), signed=True)
            return values[moved(own) if moved else own]

        weights, bucket = of_old_rows(self.weights), of_old_rows(self.bucket)
        return replace(self, source=old, weights=weights, bucket=bucket, moved=moved)

    def taken(self, epoch: int, position: int, step: int) -> list[int]:
        """How many samples a mixture has had from each part by then, if it was never changed."""
        mixing = self._shuffle
        assert isinstance(self.source, Mix) and isinstance(mixing, Mixing)
        turns = zip(mixing.totals, mixing.turns_before(position, step), strict=True)
        found = dict(zip(self.source.used, (epoch * total + n for total, n in turns), strict=True))
        return [found.get(number, 0) for number in range(len(self.source.parents))]

    def orders(
        self, seed: int, epoch: int, division: Division, layout: StepBounds, kept: Sequence[Carried]
    ) -> Orders:
        key = derive("order", seed, epoch)
        if isinstance(self._shuffle, Mixing):
            assert isinstance(self.source, Mix)
            used = [kept[number] for number in self.source.used]
            orders = self._shuffle.orders(seed, epoch, layout.first_step, used)
        else:
            shuffle = self._shuffle
            orders = Orders(shuffle.order(key), shuffle.ahead(key), laps=shuffle.laps(key))
        order, ahead, parts, laps = orders
        if self._keys:
            order = bucketed(orders, self._keys, division, layout, key if self.is_random else None)
        if (moved := self.moved) is None:
            return Orders(order, ahead, parts, laps)
        return Orders(lambda at: moved(order(at)), ahead and (lambda at: moved(ahead(at))), parts)
