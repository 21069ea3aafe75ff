"""From what was fetched to what the loop gets, in the loop's thread and in any shape of batch."""

import operator
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import torch
from torch.utils.data import default_collate

from shardload import collate
from shardload._base.errors import UsageError, warn
from shardload._device.nested import fields_of, map_tensors
from shardload._device.transfer import copy_ahead
from shardload._loader.fetch.stages import Step
from shardload._loader.parallel import as_field, split_by_sample
from shardload._views.parts import (
    Part,
    ViewList,
    as_dicts,
    as_samples,
    first_sample,
    is_pil,
    parts_of,
    sample_count,
)
from shardload.collate import pad
from shardload.transforms._base import Columns, stacked_if_alike
from shardload.transforms._forms import has_channels_first, plain
from shardload.transforms._pairs import check_followers, with_roles
from shardload.transforms._per_sample import Calls, Timer
from shardload.transforms._pipeline import Pipeline
from shardload.transforms._steps import chosen_types, flattened, may_move

#: Of work, or else of waiting. A quick script stays below both, however loaded its machine is.
_BUSY_SECONDS, _SECONDS = 2, 10
_SHARE = 0.25
_TELLING_SAMPLES = 32


class EachSample:
    """The user's own transforms on a sample's first field, as a data set would run them."""

    def __init__(self, steps: list[Callable[..., Any]]) -> None:
        self.steps, self._calls = steps, Calls(steps)
        #: The fields that move with the first, once a sample has shown them.
        self._followers: list[int] | None = None if may_move(steps) or chosen_types(steps) else []

    def __call__(self, sample: Any) -> Any:
        columns, rebuild = fields_of(sample)
        if self._followers is None:
            parts = with_roles(parts_of([[x] for x in columns], _names_in(sample)), self.steps)
            places = Columns(parts, []).followers
            for step in flattened(self.steps) if places else ():
                check_followers(step, parts)
            self._calls = Calls(self.steps, followers=[parts[place] for place in places])
            self._followers = places
        columns[0], moved = self._calls(columns[0], [columns[place] for place in self._followers])
        for place, value in zip(self._followers, moved, strict=True):
            columns[place] = value
        return rebuild(columns)


def has_pictures(sample: Any) -> bool:
    return any(map(is_pil, fields_of(sample)[0]))


def collate_with_pictures(samples: list[Any]) -> Any:
    """As torch does, but for PIL images, which become tensors as they would from shards."""
    if not has_pictures(samples[0]):
        return default_collate(samples)
    columns = [*map(list, zip(*(fields_of(sample)[0] for sample in samples), strict=True))]
    if modes := {each.mode for each in columns[0] if is_pil(each)} - {"RGB", "L"}:
        raise UsageError(
            f"A PIL image has the mode {min(modes)!r}, which a tensor would not show. Let the data"
            ' set give image.convert("RGB"), or a tensor.'
        )
    if is_pil(samples[0]) and len({(image.size, image.mode) for image in samples}) > 1:
        raise UsageError(  # a list of them would pass for a batch's fields
            "These PIL images differ in shape. Let the data set give tuples, as in (image,)."
        )
    batch = [stacked_if_alike(plain(x)) if is_pil(x[0]) else default_collate(x) for x in columns]
    return batch if type(samples[0]) is tuple else fields_of(samples[0])[1](batch)


class OneType:
    """Keeps each field a tensor, or a list, in all of a loader's batches.

    Only its results show whether a user's step gives one size, so the first batch decides. Where
    the stored sizes vary, a small one may agree by chance, and is held back until more have come.
    """

    def __init__(self, always_lists: bool, sizes_vary: bool = False) -> None:
        self._always_lists, self._sizes_vary = always_lists, sizes_vary
        self._listed: dict[tuple[int, ...], bool] = {}

    def kept(self, steps: Iterable[list[Any]]) -> Iterator[list[Any]]:
        steps = iter(steps)
        if self._sizes_vary and not self._listed:
            steps = chain(self._first_few(steps), steps)
        for step in steps:
            yield [*map(self._batch, step)]

    def _first_few(self, steps: Iterator[list[Any]]) -> Iterator[list[Any]]:
        held, samples = [], 0
        while samples < _TELLING_SAMPLES and (step := next(steps, [])):
            held.append(step)
            for fields, _ in map(fields_of, step):
                samples += len(fields[0]) if torch.is_tensor(fields[0]) else _TELLING_SAMPLES
                self._listed |= {(n,): True for n, each in enumerate(fields) if type(each) is list}
        return iter(held)

    def _batch(self, batch: Any) -> Any:
        fields, rebuild = fields_of(batch)
        found = [self._field(values, (place,)) for place, values in enumerate(fields)]
        return batch if all(map(operator.is_, found, fields)) else rebuild(found)

    def _field(self, values: Any, key: tuple[int, ...]) -> Any:
        if isinstance(values, ViewList):
            return ViewList(self._field(view, (*key, n)) for n, view in enumerate(values))
        if isinstance(values, torch.Tensor) and values.ndim:
            return list(values) if self._listed.setdefault(key, self._always_lists) else values
        if type(values) is not list or self._listed.setdefault(key, True):
            return values
        if type(values := stacked_if_alike(values)) is list:
            raise UsageError(
                f"The transform gave field {key[0]} one size at first, so that it was stacked,"
                " and now gives several. End it with a crop or resize, or pass"
                " collate_fn=shardload.collate.lists, or collate.Padded() for sequences."
            )
        return values


def fitted_to_batch(pipeline: Pipeline, batch: Any, batched: bool, collate_fn: Any) -> Pipeline:
    """To the parts that a batch shows, since the data set and `collate_fn` may make any."""
    own = batched and collate_fn not in (None, default_collate)
    if own and pipeline.has_image_steps and _may_be_pictures(batch):
        raise UsageError(
            "transform= changes the first field of a batch, and collate_fn gave a list that may be"
            " of pictures. Let it return a tuple of fields, such as (pictures,)."
        )
    if any(part.entries for part in pipeline.parts):
        return pipeline
    names = _names_in(batch) or [part.name for part in pipeline.parts]
    shown = parts_of(_columns(fields_of(batch)[0], batched), names)
    origins = {part.name: part.continues for part in pipeline.parts}  # which no batch can show
    return pipeline.fitted_to(tuple(replace(x, continues=origins.get(x.name)) for x in shown))


def transformed(
    batch: Any, batched: bool, copied: set[int], apply: Callable[[list[Any], int], list[Any]]
) -> Any:
    """`apply` gets the columns and their length. It may write in place, and the tensors may be
    the data set's own, so the columns that it changes are `copied`."""
    given, rebuild = fields_of(batch)
    columns = [
        map_tensors(torch.clone, column) if place in copied else column
        for place, column in enumerate(_columns(given, batched))
    ]
    columns = apply(columns, sample_count(columns[0]))
    return rebuild(columns if batched else [*map(first_sample, columns)])


def in_parts(batches: Iterable[Any], devices: int) -> Iterator[list[Any]]:
    for batch in batches:
        if devices == 1:
            yield [batch]
            continue
        columns, rebuild = fields_of(batch)
        yield [
            rebuild(list(part))
            for part in split_by_sample(tuple(map(as_field, columns)), devices)[0]
        ]


def _may_be_pictures(batch: Any) -> bool:
    return type(batch) is list and all(
        has_channels_first(each) and len(each) in (1, 3, 4) for each in batch
    )


def _columns(fields: list[Any], batched: bool) -> list[Any]:
    return fields if batched else [x[None] if isinstance(x, torch.Tensor) else [x] for x in fields]


def _names_in(item: Any) -> list[Any]:
    return list(item if isinstance(item, Mapping) else getattr(item, "_fields", ()))


def collated(
    collate_fn: Any, parts: Sequence[Part], as_dict: bool, steps: Iterable[Step]
) -> Iterator[list[Any]]:
    keys, names = keys_of(parts), [part.name for part in parts]
    for step in steps:
        if type(collate_fn) is collate.Padded:  # samples would not show it which fields are ragged
            fields = [[*map(_list_if_ragged, columns, parts)] for columns in step]
            yield pad(collate_fn, fields, names, bool(keys) or as_dict)
        elif collate_fn is collate.flat and all(names):
            yield [collate.flatten(columns, names) for columns in step]
        else:
            yield [_collate(part, collate_fn, keys) for part in step]


def keys_of(parts: Sequence[Part]) -> list[str]:
    """None, unless the samples are dicts."""
    return [part.key for part in parts if part.key is not None]


def moved_ahead(
    steps: Iterable[list[Any]], devices: Sequence[torch.device]
) -> Generator[list[Any], None, None]:
    """Each step's parts on their devices. A GPU's copy runs while the step before it is used."""
    ahead = any(device.type == "cuda" for device in devices)
    waiting = None
    for step in steps:
        started = [copy_ahead(part, device) for part, device in zip(step, devices, strict=False)]
        if not ahead:
            yield [receive() for receive in started]
            continue
        if waiting:
            yield [receive() for receive in waiting]
        waiting = started
    if waiting:
        yield [receive() for receive in waiting]


def named(steps: Iterable[list[Any]], names: tuple[str, ...]) -> Iterator[list[Any]]:
    for step in steps:
        if all(isinstance(part, dict) and {*names} <= {*part} for part in step):
            yield step
            continue
        if not all(isinstance(part, tuple | list) and len(part) == len(names) for part in step):
            raise UsageError(f"as_dict=True needs collate_fn to keep the fields {names}.")
        yield [dict(zip(names, part, strict=True)) for part in step]


def _list_if_ragged(values: Any, part: Part) -> Any:
    """As it is stored. A transform stacks its results whenever a batch's have one shape."""
    if part.role != "plain":  # a picture's first dimension is no length
        return stacked_if_alike(values)
    stacked = part.shape is None and isinstance(values, torch.Tensor) and values.ndim > 1
    return list(values) if stacked else values


def _collate(columns: tuple[Any, ...], collate_fn: Any, keys: list[str]) -> Any:
    if collate_fn is not None and not _already_stacked(columns, collate_fn):
        samples = as_dicts(columns, keys) if keys else as_samples(columns)
        return _with_views(collate_fn(samples), columns)
    if keys:
        return dict(zip(keys, columns, strict=True))
    return list(columns) if collate_fn in (None, default_collate) else columns  # as torch gives


def _with_views(batch: Any, columns: tuple[Any, ...]) -> Any:
    """Marks the fields that are still a batch for each view, lest they be split as samples."""
    views = [column for column in columns if isinstance(column, ViewList)]
    if not views or type(batch) not in (list, tuple, dict):
        return batch
    fields, rebuild = fields_of(batch)
    return rebuild([ViewList(x) if any(_stacks(x, v) for v in views) else x for x in fields])


def _stacks(field: Any, views: ViewList) -> bool:
    return (
        type(field) is list
        and len(field) == len(views)
        and all(
            isinstance(batch, torch.Tensor)
            and batch.ndim == getattr(view[0], "ndim", -1) + 1 > 0
            and len(batch) == sample_count(views)
            for batch, view in zip(field, views, strict=True)
        )
    )


def _already_stacked(columns: tuple[Any, ...], collate_fn: Any) -> bool:
    return collate_fn in (default_collate, collate.stack, collate.padded) and all(
        isinstance(batch, torch.Tensor)
        for column in columns
        for batch in (column if isinstance(column, ViewList) else [column])
    )


@dataclass
class SlowStepWarning:
    """Over all of a loader's passes."""

    _seconds: float = 0
    _warned: bool = False

    def watched(self, steps: Iterable[Any], find: Callable[[], list[Timer]]) -> Iterator[Any]:
        latest = time.perf_counter()
        for step in steps:
            if not self._warned:
                self._seconds -= latest - (latest := time.perf_counter())
                self._judge(find())
            yield step

    def _judge(self, spent: list[Timer]) -> None:
        seconds, busy = sum(each.seconds for each in spent), sum(each.busy for each in spent)
        if (busy > _BUSY_SECONDS or seconds > _SECONDS) and seconds > _SHARE * self._seconds:
            self._warned = True
            warn(
                f"The loop has spent {min(seconds / self._seconds, 1):.0%} of its time waiting for"
                " transform steps that take one sample at a time. Pass processes=N to the"
                " DataLoader to run them in N worker processes; see docs/own-code.md."
            )
