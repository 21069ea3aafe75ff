"""Steps that are not ours, run on one sample at a time on the CPU, as a data set would."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import default_collate, default_convert

from shardload._base.errors import UsageError, choice
from shardload._codecs.stored import Photo
from shardload._device.crossing import moved
from shardload._views.detection import target_part
from shardload._views.parts import Part, is_pil
from shardload.transforms._base import Columns, Draws
from shardload.transforms._forms import (
    FORMS,
    as_form,
    has_channels_first,
    is_stored_picture,
    only_as_tensor,
    plain,
)
from shardload.transforms._pairs import through
from shardload.transforms._steps import (
    Declared,
    box_format,
    declared,
    flattened,
    implied_form,
    is_v2,
    name_of,
    runs_users_code,
)

#: torchvision's conversions refuse a tensor, so they get one in this form.
_FOR_CONVERSIONS = {"ToTensor": "numpy", "PILToTensor": "pil"}


class PerSample(Declared):
    """Calls `function` on each sample's first field, or on `(image, target)` for detection data.

    Args:
        takes: "pil", "tensor" (channels first) or "numpy" (channels last). It may return any of
            them; an array becomes a tensor with the channels first.

    >>> T.PerSample(lambda array: array[:8], takes="numpy")(image).shape
    torch.Size([3, 8, 48])
    """

    def __init__(self, function: Callable[..., Any], takes: str = "pil") -> None:
        if not callable(function) or isinstance(function, type):
            raise UsageError(f"PerSample takes a function or another callable, not {function!r}.")
        self.function, self.takes = function, choice(takes, "takes", FORMS)
        self.__name__ = getattr(function, "__name__", type(function).__name__)

    def __call__(self, sample: Any, target: dict[str, Any] | None = None) -> Any:
        if target is None:
            return Calls([self])(sample)[0]
        image, (target,) = Calls([self], followers=[target_part()])(sample, [target])
        return image, target

    def __repr__(self) -> str:
        return f"PerSample({self.function!r}, takes={self.takes!r})"


class _Call(NamedTuple):
    function: Callable[..., Any]
    takes: str  # the form that it declares, if any
    watched: bool  # whether nothing says that it was written for a tensor
    pil_next: bool  # whether the next step declares nothing, and is taken to want a PIL image


class Calls:
    """One sample through steps, each of which gets the form that it takes.

    Args:
        forms: Each step's `implied_form`. Without them, the first gets the sample as it is.
        followers: The parts that follow the picture.
        pictures: Whether the samples are known to be pictures, even as floats.
    """

    def __init__(
        self,
        steps: Sequence[Any],
        forms: Sequence[str] = (),
        followers: Sequence[Part] = (),
        pictures: bool = False,
    ) -> None:
        if not forms:
            steps = list(flattened(list(steps)))
            forms = [implied_form(steps[:n], steps[n:]) if n else "" for n in range(len(steps))]
        self._parts, self._pictures = followers, pictures
        self._calls: list[_Call] = []
        wants_pil = [
            x == "pil" and not declared(step)[1] for x, step in zip(forms, steps, strict=True)
        ]
        self._pil_first = any(wants_pil[:1])
        self._image_first = "image" in forms[:1] and is_v2(steps[0])
        for step, implied, pil_next in zip(steps, forms, [*wants_pil[1:], False], strict=False):
            function, takes = declared(step)
            watched = not takes and implied in ("", "pil") and runs_users_code(function)
            self._calls.append(_Call(function, takes, watched, pil_next))

    def __call__(self, sample: Any, values: Sequence[Any] = ()) -> tuple[Any, list[Any]]:
        followers = list(values)
        if self._pil_first and is_stored_picture(sample):
            sample = as_form(sample, "pil")
        elif self._image_first and has_channels_first(sample):  # our ToImage has left it plain
            from torchvision import tv_tensors

            sample = tv_tensors.Image(sample)
        box_terms: dict[str, Any] = {}
        for function, takes, watched, pil_next in self._calls:
            sample = _as_argument(sample, function, takes)
            crop = sample[0] if type(sample) is tuple and sample else sample  # as from TenCrop
            if watched and self._is_tensor_picture(crop):
                with only_as_tensor(crop, function, alone=crop is sample):
                    sample, followers = through(function, sample, followers, self._parts, box_terms)
            else:
                sample, followers = through(function, sample, followers, self._parts, box_terms)
            if takes and isinstance(sample, np.ndarray | torch.Tensor):
                # The form that one step asked for is not forced on the next.
                tensor = as_form(sample, "tensor")
                sample = (
                    as_form(sample, "pil") if pil_next and is_stored_picture(tensor) else tensor
                )
        return sample, followers

    def _is_tensor_picture(self, sample: Any) -> bool:
        return is_stored_picture(sample) or (self._pictures and has_channels_first(sample))


def _as_argument(sample: Any, function: Any, takes: str) -> Any:
    if not takes and isinstance(sample, Photo):
        takes = "tensor"
    elif not takes and isinstance(sample, torch.Tensor):
        takes = _FOR_CONVERSIONS.get(name_of(function), "")
    return as_form(sample, takes) if takes else sample


@dataclass
class Timer:
    """The time that users' steps take, without the first batch, in which libraries are imported."""

    seconds: float = 0
    busy: float = 0  # of those, on a core: other programs' load does not add to it
    _warm: bool = False

    @contextmanager
    def counting(self) -> Iterator[None]:
        seconds, busy = time.perf_counter(), time.thread_time()
        yield
        if self._warm:
            self.seconds += time.perf_counter() - seconds
            self.busy += time.thread_time() - busy
        self._warm = True


@dataclass
class Finished:
    """A sample that has had the steps behind its loop already, as torchvision runs them.

    The mark goes with the value, since the batched steps may run in another process.
    """

    value: Any


@dataclass(eq=False)
class SampleLoop:
    """A planned step: users' steps in a row, on each sample of a batch in turn."""

    steps: list[Any]
    forms: list[str]  # each one's `implied_form`
    #: torchvision's steps that follow, where ours take their place for pictures. Ours take nothing
    #: else, such as a tuple of crops, so that gets these here and is `Finished`.
    replaced: list[Any] = field(default_factory=list)
    #: False leaves a tuple or dict of crops with its sample, for a `collate_fn` to take.
    stacks_crops: bool = True
    #: Set in a worker process: given the draws, it goes through the samples' numbers, seeding each.
    seeded: Callable[[Draws], Iterator[int]] | None = None
    #: Makes a batch of the first field's results, if they have one shape.
    collate: Callable[[list[Any]], Any] = default_collate
    spent: Timer = field(default_factory=Timer)
    _calls: Calls | None = None  # made late, as `steps` grows while a pipeline is planned
    draws_key = "Looped"  # see `Transform.draws_key`

    def on_columns(self, columns: Columns, draws: Draws) -> None:
        batch, places = columns.values[0], columns.followers
        device = getattr(batch[0], "device", "cpu")
        calls = self._calls = self._calls or self._calls_for(columns)
        samples = list(moved(batch, "cpu"))
        others = [list(moved(columns.values[place], "cpu")) for place in places]
        followers = [[values[number] for values in others] for number in range(len(samples))]
        with self.spent.counting():
            for number in self.seeded(draws) if self.seeded else range(len(samples)):
                sample, followers[number] = calls(samples[number], followers[number])
                samples[number] = (
                    self._picture_or_finished(sample) if self.replaced else plain(sample)
                )
        listed = columns.has_targets or any(isinstance(sample, Finished) for sample in samples)
        columns.values[0] = moved(samples if listed else self.batch_of(samples), device)
        for place, values in zip(places, map(list, zip(*followers, strict=True)), strict=True):
            columns.values[place] = moved(
                values if columns.has_targets else _stacked(values), device
            )

    def batch_of(self, samples: list[Any]) -> Any:
        crops = not self.stacks_crops and isinstance(samples[0], tuple | list | Mapping)
        return samples if crops else _stacked(samples, self.collate)

    def _calls_for(self, columns: Columns) -> Calls:
        followers = [columns.parts[place] for place in columns.followers]
        pictures = any(part.role == "picture" for part in columns.parts[:1])
        return Calls(self.steps, self.forms, followers, pictures)

    @cached_property
    def _replaced_calls(self) -> Calls:
        return Calls(self.replaced)

    def _picture_or_finished(self, sample: Any) -> Any:
        picture = sample
        if is_pil(sample) and sample.mode in ("RGB", "L"):
            return plain(sample)
        if _is_array_of_bytes(sample) and name_of(self.replaced[0]) in ("ToTensor", "ToImage"):
            picture = torch.from_numpy(sample.transpose(2, 0, 1).copy())
        if _suits_batched_steps(picture):
            return plain(picture)
        result = plain(self._replaced_calls(sample)[0])
        # Arrays become tensors here, so that they reach the device before they are collated.
        return Finished(default_convert(result) if self.stacks_crops else result)


def _suits_batched_steps(value: Any) -> bool:
    return (
        has_channels_first(value)
        and type(value).__name__ in ("Tensor", "Image")  # torchvision treats a Mask otherwise
        and (value.dtype == torch.uint8 or value.is_floating_point())
    )


def _is_array_of_bytes(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.ndim == 3 and value.dtype == np.uint8


def _stacked(samples: list[Any], collate: Callable[[list[Any]], Any] = default_collate) -> Any:
    ragged = len({getattr(sample, "shape", None) for sample in samples}) > 1
    return samples if ragged else collate(samples)


def loops_in(steps: Sequence[Any]) -> Iterator[SampleLoop]:
    """Among planned steps, and inside those that have steps of their own."""
    for step in steps:
        if isinstance(step, SampleLoop):
            yield step
        for chain in getattr(step, "chains", ()):
            yield from loops_in(chain.steps)


def check_box_format(steps: Sequence[Any]) -> None:
    """A loop remembers the boxes' format only until it ends."""
    before: list[Any] = []
    for step in steps:
        takes_boxes = any(is_v2(inner) for loop in loops_in([step]) for inner in loop.steps)
        if takes_boxes and (other := box_format(before)) != "XYXY":
            raise UsageError(
                f"The boxes are converted to {other}, which a v2 step behind one of shardload's"
                " would take for XYXY. Move ConvertBoundingBoxFormat behind shardload's steps."
            )
        before += step.steps if isinstance(step, SampleLoop) else ()
