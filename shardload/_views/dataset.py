"""A split of a converted data set, or a view of one."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from shardload._base.errors import UsageError
from shardload._device.nested import fields_of
from shardload._device.transfer import Transfer
from shardload._store.fields import Field
from shardload._store.rows import Rows
from shardload._store.statistics import Stats
from shardload._views import measures
from shardload._views.adapter import Concatenation, OurDataset, field_source, have_one_transform
from shardload._views.added import Added, added_in, with_fields
from shardload._views.concat import Concat, check_alike, with_most_codes
from shardload._views.groups import Grouping
from shardload._views.packs import packs_of
from shardload._views.parts import Values, as_dicts, as_samples
from shardload._views.random_split import Split, split_rows
from shardload._views.select import Selection, asked_for
from shardload._views.shards import Shards, read_few, shards_in
from shardload._views.source import Source, as_indices, joined_as
from shardload._views.subset import Slice, Subset
from shardload._views.windows import FUTURE, windows_of
from shardload.collate import POSITIONS
from shardload.transforms._base import stacked_if_alike
from shardload.transforms._pipeline import Assigned
from shardload.transforms._standardize import named_field
from shardload.transforms._steps import callables, flattened, settings_of

if TYPE_CHECKING:
    from shardload._api.encoder import Encoder

_DEEPEST_JOIN = 200  # each nests in the next, and Python's stack ends at about 300
_WITHOUT_EFFECT = ("targets", "target_transform", "transforms")
#: What a copy makes anew.
_DERIVED = {"_source", "_shards", "_view", "_schema", "_keyed", "_assigned"}
_OTHER_LABELS = (
    "To change the labels, give the loader steps for that field, as in transform={-1: function},"
    " or convert the data with the new ones. To leave out samples, use subset()."
)
_TARGETS, _INPUTS = ("y", "label", "labels", "target", FUTURE), ("x", "cat", "image", POSITIONS)


class _NoRows(UsageError, AttributeError):
    pass


@dataclass(frozen=True)
class Lineage:
    """What a view takes over from the data set that it was made of."""

    #: Whose transform it has, until it is given its own.
    parent: Dataset | None = None
    #: The random splits that have left out other rows than these.
    splits: tuple[Split, ...] = ()


class Targets(list[Any]):
    """A list that refuses changes, as they would not reach the samples. Its copies take them."""

    def _refuse(self, *arguments: Any, **named: Any) -> Any:
        raise UsageError(f"Changing ds.targets would not change the samples. {_OTHER_LABELS}")

    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse
    append = extend = insert = pop = remove = clear = sort = reverse = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


class Dataset(OurDataset):
    """One split of converted data, from `shardload.open` or `shardload.convert`.

    A sample is a tuple of fields, such as a table's inputs `x` and target `y`. Indexing gives CPU
    tensors, as `TensorDataset` does, and they are copies. Methods such as `select` and `subset`
    give a view: another `Dataset` on the same files, with nothing copied. It pickles as a path.

    >>> ds[1]
    (tensor([21.0000,  1.5000]), tensor(1))
    >>> x, y = ds[:4]
    >>> x.shape, len(ds + ds)
    (torch.Size([4, 2]), 20)
    """

    lineage = Lineage()
    _transform: Any = None
    _assigned: Assigned | None = None
    _one_by_one = False

    def __init_subclass__(cls, **options: Any) -> None:
        """Loaders call `__getitems__`, which must not pass over a subclass's `__getitem__`."""
        super().__init_subclass__(**options)
        own = cls.__getitem__ is not Dataset.__getitem__
        cls._one_by_one = own and cls.__getitems__ is Dataset.__getitems__

    def __init__(self, view: Rows | Source, selection: Selection | None = None) -> None:
        if isinstance(view, Rows):
            view = Shards(view, list(selection or view.reader.schema.default))
        self._source, self._shards = view, with_most_codes(shards_in(view))
        self._view, self._schema = self._shards.view, self._shards.reader.schema
        self._keyed = view.parts[0].key is not None
        if self._keyed and len(set(self.field_names)) < len(self.field_names):
            raise UsageError(
                f"as_dict needs a name for each field, and {self.field_names} repeats one."
                " Select each field once."
            )

    def __reduce__(self) -> tuple[Any, ...]:
        state = self._state() | {"_transform": self.transform}
        state["lineage"] = replace(self.lineage, parent=None)
        return _remade, (type(self), Dataset, self._source), state

    def _state(self) -> dict[str, Any]:
        """With all that the user or a subclass has assigned."""
        own = vars(self).items()
        return {k: v for k, v in own if k not in _DERIVED and not isinstance(v, Targets)}

    def __shardload_source__(self) -> Source:
        return self._source

    def __shardload_steps__(self) -> list[Any] | None:
        return self._assigned_steps() if type(self) is Dataset else None

    def __repr__(self) -> str:
        reader = self._view.reader
        return (
            f"Dataset({str(reader.folder)!r}, split={reader.name!r}, samples={len(self)},"
            f" fields={self.field_names}){'.as_dict()' if self._keyed else ''}"
        )

    def __add__(self, other: Any) -> Concatenation[Any]:
        ours = all(type(each) in (Dataset, Joined) for each in (self, other))
        return Joined([self, other]) if ours else Concatenation([self, other])

    def __len__(self) -> int:
        return len(self._source)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice | Sequence) or np.ndim(index):
            columns = tuple(self._read(index))
            return dict(zip(self.field_names, columns, strict=True)) if self._keyed else columns
        read = self._samples if self._one_by_one else self.__getitems__
        return read([operator.index(index)])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        singly = self._one_by_one or np.ndim(next(iter(indices), 0))
        return [self[index] for index in indices] if singly else self._samples(indices)

    @property
    def fields(self) -> dict[str, Field]:
        """Every stored field, selected or not, and those of `select` and `with_fields`.

        >>> ds.fields["x"].shape, ds.fields["x"].columns
        ((2,), ['age', 'fare'])
        """
        added = (each.field for each in added_in(self._source).values())
        return {f.name: f for f in (*self._schema.fields, *self._shards.described, *added)}

    @property
    def field_names(self) -> tuple[str, ...]:
        """The name of each part of a sample.

        >>> ds.field_names
        ('x', 'y')
        """
        return tuple(part.name for part in self._source.parts)

    @property
    def columns(self) -> list[str]:
        """The source table's column names, or else the fields that `column` gives.

        >>> ds.columns
        ['age', 'fare', 'label']
        """
        own = (f for f in self._schema.fields if f.kind == "text" or (f.dense and not f.shape))
        return list(self._schema.columns) or [field.name for field in own]

    @property
    def indices(self) -> np.ndarray:
        """Each sample's row in its stored split, also after `subset` and `random_split`.

        >>> ds.subset([7, 2, 5]).subset([2, 0]).indices.tolist()
        [5, 7]
        """
        if "indices" in vars(self):
            return vars(self)["indices"]
        if joined := joined_as(self._source):
            raise _NoRows(f"These {min(joined)} have several rows each. Ask the view before them.")
        return measures.per_sample(self._source, lambda *found: found[-1], "", np.arange(len(self)))

    @indices.setter
    def indices(self, own: Any) -> None:
        """A subclass may keep something under this name."""
        vars(self)["indices"] = own

    @property
    def transform(self) -> Any:
        """What is done to each sample's first field: assign a callable, or a list of them.

        Indexing and either loader apply it. A view has that of the data set it came from, until it
        is assigned its own.

        >>> ds.transform = lambda x: x * 2
        >>> ds[0]
        (tensor([40.,  1.]), tensor(0))
        """
        parent = self.lineage.parent
        return self._transform if parent is None else self._inherited(parent)

    @transform.setter
    def transform(self, transform: Any) -> None:
        callables(transform, "ds.transform")
        self._transform, self.lineage = transform, replace(self.lineage, parent=None)

    @cached_property
    def classes(self) -> list[str]:
        """The name of each label.

        >>> ds.classes
        ['no', 'yes']
        """
        added = [each.field for each in added_in(self._source).values()]
        labels = [field for field in added if field.name in _TARGETS]
        for field in (*labels, *self._shards.described[::-1], *self._schema.fields, *added):
            if field.classes:
                return list(field.classes)
        raise AttributeError(f"{self!r} has no classes: none of its fields holds labels.")

    @cached_property
    def class_to_idx(self) -> dict[str, int]:
        """Each name's label.

        >>> ds.class_to_idx
        {'no': 0, 'yes': 1}
        """
        return {name: label for label, name in enumerate(self.classes) if name}

    @cached_property
    def targets(self) -> list[Any]:
        """Each sample's label or target, as it is stored, without reading the other fields.

        >>> ds.targets[:4]
        [0, 1, 0, 1]
        """
        extras = added_in(self._source).keys() - {*_TARGETS, *self._schema.default}
        for names in ([x for x in self.field_names if x not in extras], self._schema.default):
            if self._schema.kind != "detection" and (name := self._target_among(names)):
                with suppress(UsageError):  # windows that have left the field out
                    alone = self._source.selecting([name], keyed=False)
                    if alone.parts[0].shape is not None:
                        (values,) = alone.read(np.arange(len(self)), Transfer())
                        return Targets(torch.as_tensor(values).tolist())
        raise AttributeError(f"{self!r} has no targets of one shape. Read them by indexing.")

    def __setattr__(self, name: str, value: Any) -> None:
        """Other names that change the samples of torchvision's data sets must not seem to."""
        if name in _WITHOUT_EFFECT and value is not None and self._applies_transform():
            if name == "transforms":
                raise UsageError(
                    "ds.transforms would not change the samples. Assign ds.transform, whose steps"
                    " move masks and boxes with the picture."
                )
            stored = getattr(self, "targets", None) if name == "targets" else None
            if stored is None or not np.array_equal(stored, value):
                raise UsageError(f"ds.{name} would not change the samples. {_OTHER_LABELS}")
            if isinstance(value, list):
                value = Targets(value)
            elif isinstance(value, np.ndarray):
                (value := value.copy()).flags.writeable = False
        super().__setattr__(name, value)

    @property
    def category_ids(self) -> list[Any]:
        """On COCO, the source's category id for each label; None where a label is unused.

        >>> coco = shardload.convert("coco/")
        >>> image, target = coco[0]
        >>> ids = [coco.category_ids[label] for label in target["labels"]]  # as the JSON has them
        """
        return list(self._schema.details.get("category_ids", {}).get(self._view.reader.name, ()))

    def column(self, name: str) -> np.ndarray:
        """One column or scalar field, with codes turned back into their text.

        A window has its first row's value.

        >>> ds.column("label")[:3].tolist()
        ['no', 'yes', 'no']
        """
        return measures.column_of(self._source, name)

    def lengths(self, field: str | None = None) -> np.ndarray:
        """Each sample's length in a field of lists, or of text in bytes, without reading values.

        >>> texts = shardload.convert([{"ids": [7, 8, 9]}, {"ids": [4]}], "texts.shards")
        >>> texts.lengths("ids").tolist()
        [3, 1]
        """
        return measures.lengths_of(self._source, field)

    def stats(self, field: str | None = None) -> Stats:
        """Statistics of these rows, for the named field or else the first.

        `.mean`, `.std`, `.min`, `.max`, `.missing` and `.count` are per column or channel.

        >>> ds.stats().mean.tolist()
        [24.5, 5.0]
        """
        return measures.Measured(self._source, field).stats()

    def encoder(self) -> Encoder:
        """For a table: an `Encoder`, which turns raw rows into this view's input fields.

        >>> ds.encoder()({"age": 30, "fare": 2})
        (tensor([30.,  2.]),)
        """
        from shardload._api.encoder import encoder_for

        return encoder_for(self._schema, self._shards.described, self._keyed)

    def select(self, *fields: str | Sequence[str]) -> Dataset:
        """A view whose samples have these fields or columns. A list of columns makes one field.

        >>> ds.select(["fare", "age"], "label")[0]
        (tensor([ 0.5000, 20.0000]), tensor(0))
        """
        return self._view_of(self._source.selecting(asked_for(fields), self._keyed))

    def with_fields(self, /, **fields: Any) -> Dataset:
        """A view with these fields after the others. One of a name that exists takes its place.

        Each is an array, a tensor or a data set with one field, and has an entry for each sample.

        >>> ds.with_fields(row=ds.indices)[3]
        (tensor([23.0000,  3.5000]), tensor(1), tensor(3))
        """
        added = {name: Added(name, field_source(name, given)) for name, given in fields.items()}
        return self._view_of(with_fields(self._source, added, self._keyed))

    def as_dict(self) -> Dataset:
        """A view whose samples are dicts by field name, as are those of its own views.

        >>> ds.as_dict()[0]
        {'x': tensor([20.0000,  0.5000]), 'y': tensor(0)}
        """
        return self._view_of(self._source.selecting(None, keyed=True))

    def subset(self, indices: Any) -> Dataset:
        """A view of these samples, in this order. Takes what indexing takes.

        >>> ds.subset([3, 0]).column("fare").tolist()
        [3.5, 0.5]
        """
        if self._source is self._shards:
            return self._view_of(self._shards.subset(as_indices(indices, len(self))))
        taken = range(len(self))[indices] if isinstance(indices, slice) else indices
        if isinstance(taken, range) and all(0 <= n < len(self) for n in (*taken[:1], *taken[-1:])):
            return self._view_of(Slice(self._source, taken))
        return self._view_of(Subset(self._source, as_indices(indices, len(self))))

    def random_split(
        self,
        fractions: Sequence[float],
        seed: int = 0,
        *,
        stratify: Any = None,
        by: Any = None,
    ) -> list[Dataset]:
        """Disjoint views, from fractions that add up to 1 or counts that add up to the length.

        Every rank gets the same ones, and an append moves no row between them. Each keeps the data
        set's order, so it reads fast. `stratify` keeps a column's shares in each part, and `by`
        keeps the rows with one value together. Both also take several columns, or an array.

        >>> train, val = ds.random_split([0.8, 0.2], stratify="label")
        >>> len(train), sorted(val.targets)
        (8, [0, 1])
        """
        split = Split(Grouping.of(by, self._source, "by"), operator.index(seed))
        classes, before = Grouping.of(stratify, self._source, "stratify"), self.lineage.splits
        views = [*map(self.subset, split_rows(self._source, fractions, split, classes, before))]
        # An array is of these rows, and would only be a burden to the parts.
        split = Split(split.by and Grouping(split.by.columns), split.seed)
        for view in views:
            if 0 < len(view) < len(self):
                view.lineage = replace(view.lineage, splits=(*before, split))
        return views

    def windows(
        self, size: int, horizon: int = 0, *, stride: int = 1, by: Any = None, time: Any = "auto"
    ) -> Dataset:
        """A view whose samples are `size` consecutive rows, in each field.

        A window starts every `stride` rows. With a `horizon`, a last field `future` has the next
        rows of the last field. With `by`, each value of that column, those columns or that array is
        a series of its own, and no window leaves its series. Each series is put in the order of
        the column or columns `time`: by default the table's dates, and with None as the rows stand.

        >>> past, future = ds.select("fare").windows(3, horizon=2)[0]
        >>> past.tolist(), future.tolist()
        ([0.5, 1.5, 2.5], [3.5, 4.5])
        """
        series = Grouping.of(by, self._source, "by")
        if not all(split.by and split.by.keeps_whole(series) for split in self.lineage.splits):
            raise UsageError(
                "These rows come from random_split, so windows would skip over the rows of the"
                " other parts. Split by time with subset(), or by whole series: give random_split"
                " and windows the same by=."
            )
        return self._view_of(windows_of(self._source, size, horizon, stride, series, time))

    def pack(self, length: int, pad: Any = 0, overlong: str = "refuse") -> Dataset:
        """A view of dicts, each with whole samples end to end in `length` tokens of every list.

        `position_ids` restart at 0 with each, and with the padding. `pad` is as `Padded`'s values.
        `labels` gets -100 on padding and on each sample's first token. A longer sample is refused,
        unless `overlong` is "split" or "cut". Call a model with `use_cache=False`, and no mask.

        >>> texts = shardload.convert([{"ids": [7, 8, 9]}, {"ids": [4]}], "texts.shards")
        >>> texts.pack(6)[0]
        {'ids': tensor([7, 8, 9, 4, 0, 0]), 'position_ids': tensor([0, 1, 2, 0, 0, 1])}
        """
        return self._view_of(packs_of(self._source, self.fields, length, pad, overlong))

    def _target_among(self, names: Sequence[str]) -> str | None:
        """The last field that has classes or a target's name; else the last, if it is no input."""
        classed = {name for name, field in self.fields.items() if field.classes}
        if sure := [name for name in names if name in classed or name in _TARGETS]:
            return sure[-1]
        return names[-1] if len(names) > 1 and names[-1] not in _INPUTS else None

    def _view_of(self, source: Source) -> Dataset:
        """The transform is for our first field, so a view with another does without."""
        view = Dataset(source)
        firsts = (each.parts[0] for each in (source, self._source))
        alike = len({(part.continues or part.name, part.columns) for part in firsts}) == 1
        inherits = alike and self._applies_transform()
        view.lineage = Lineage(self if inherits else None, self.lineage.splits)
        return view

    def _inherited(self, parent: Dataset) -> Any:
        """The transform, until one is assigned."""
        if isinstance(parent, Joined) and parent.leaves_steps_to_parts():
            raise UsageError(
                "This is a view of joined data sets that have different transforms. Assign it a"
                " transform of its own, or take each part's view first and join those."
            )
        return parent.transform

    def _applies_transform(self) -> bool:
        """A subclass with indexing of its own may apply `self.transform` there."""
        kind = type(self)
        return (kind.__getitem__, kind.__getitems__) == (Dataset.__getitem__, Dataset.__getitems__)

    def _assigned_steps(self) -> list[Any]:
        """Without those for a field that this view has left out."""
        if (transform := self.transform) is None:
            return []
        left_out = self.fields.keys() - {part.continues or part.name for part in self._source.parts}
        return [step for step in flattened(transform) if named_field(step) not in left_out]

    def _samples(self, indices: Sequence[int]) -> list[Any]:
        columns = self._read(indices)
        return as_dicts(columns, self.field_names) if self._keyed else as_samples(columns)

    def _read(self, index: Any) -> list[Values]:
        indices, steps = as_indices(index, len(self)), self._assigned_steps()
        if not (steps and len(indices) and self._applies_transform()):
            return read_few(self._source, indices)
        assigned = self._assigned
        if assigned is None or assigned.settings != settings_of(steps):
            assigned = self._assigned = Assigned(steps, self._source)
        return assigned.read(indices)


class Joined(Dataset, Concatenation[Any]):
    """`a + b`. Until it is assigned a transform, each part keeps its own."""

    def __init__(self, datasets: Sequence[Dataset]) -> None:
        depths = (each.depth if isinstance(each, Joined) else 0 for each in datasets)
        self.depth: int = 1 + max(depths)
        if self.depth > _DEEPEST_JOIN:
            raise UsageError(
                f"a + b + ... takes up to {_DEEPEST_JOIN} steps. For more data sets, use torch's"
                " ConcatDataset([a, b, ...]), or convert their sources together."
            )
        Concatenation.__init__(self, datasets)
        check_alike(sources := [each.__shardload_source__() for each in datasets], "a + b")
        Dataset.__init__(self, Concat(sources, self.cumulative_sizes))
        splits = {id(split): split for each in datasets for split in each.lineage.splits}
        self.lineage = Lineage(datasets[0], tuple(splits.values()))

    def __shardload_steps__(self) -> list[Any] | None:
        exact = type(self) is Joined and not self.leaves_steps_to_parts()
        return self._assigned_steps() if exact else None

    def __reduce__(self) -> tuple[Any, ...]:
        return _remade, (type(self), Joined, self.datasets), self._state()

    def __repr__(self) -> str:
        return " + ".join(map(repr, self.datasets))

    def _inherited(self, parent: Dataset) -> Any:
        return self._holders()[0].transform

    def _holders(self) -> list[Any]:
        """The parts whose transforms count. `a + b + c` nests, and if each level asked the one
        below, the questions would multiply."""
        found, waiting = [], self.datasets[::-1]
        while waiting:
            part = waiting.pop()
            if isinstance(part, Joined) and part.lineage.parent is not None:
                waiting += part.datasets[::-1]
            else:
                found.append(part)
        return found

    def leaves_steps_to_parts(self) -> bool:
        """Whether they have different transforms, which only indexing applies."""
        return self.lineage.parent is not None and not have_one_transform(self._holders())

    def _read(self, index: Any) -> list[Values]:
        if not (self.leaves_steps_to_parts() and len(indices := as_indices(index, len(self)))):
            return super()._read(index)
        samples = (Concatenation.__getitem__(self, each) for each in indices.tolist())
        columns = zip(*(fields_of(sample)[0] for sample in samples), strict=True)
        return [stacked_if_alike(list(column)) for column in columns]


def _remade(kind: type[Dataset], base: type[Dataset], *arguments: Any) -> Dataset:
    """A subclass's own `__init__` may take other arguments."""
    base.__init__(dataset := object.__new__(kind), *arguments)
    return dataset
