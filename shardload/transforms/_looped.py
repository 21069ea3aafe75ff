"""Steps that are not ours, run on one sample at a time on the CPU, as a data set would."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import default_collate

from shardload._errors import UsageError
from shardload._nested import moved
from shardload.transforms._images import Target, Targets, as_tensor, is_pil
from shardload.transforms._targets import PER_OBJECT
from shardload.transforms._torchvision import is_v2, name_of

#: The v1 transforms that move no pixel, and so leave a target right.
_IN_PLACE = {
    *("ToTensor", "PILToTensor", "ToPILImage", "ConvertImageDtype", "Normalize", "ColorJitter"),
    *("Grayscale", "RandomGrayscale", "GaussianBlur", "RandomErasing", "RandomInvert"),
    *("RandomPosterize", "RandomSolarize", "RandomAdjustSharpness", "RandomAutocontrast"),
    "RandomEqualize",
}


def expects_pil(steps: Sequence[Any]) -> bool:
    """Whether the first conversion among the steps, or inside one, starts from a PIL image."""
    return next(filter(None, map(_conversion, steps)), "ToPILImage") != "ToPILImage"


def _conversion(step: Any, depth: int = 5) -> str | None:
    if (name := name_of(step)) in ("ToTensor", "PILToTensor", "ToImage", "ToPILImage"):
        return name
    inside = step if isinstance(step, dict) else getattr(step, "__dict__", {})
    parts = step[:64] if isinstance(step, list | tuple) else inside.values()
    return next(filter(None, (_conversion(part, depth - 1) for part in parts if depth)), None)


def check_for_pairs(step: Any) -> None:
    if is_v2(step) or _keeps_places(step):
        return
    if name_of(step):
        raise UsageError(
            f"{name_of(step)} of torchvision.transforms could move a picture from under its boxes."
            " Use its namesake in torchvision.transforms.v2."
        )
    try:
        with suppress(ValueError):  # a built-in may have no signature
            inspect.signature(step).bind("image", "target")
    except TypeError:
        raise UsageError(f"On COCO a transform takes (image, target); {step!r} does not.") from None


def _keeps_places(step: Any) -> bool:
    inner = getattr(step, "transforms", None)
    return all(map(_keeps_places, inner)) if inner and name_of(step) else name_of(step) in _IN_PLACE


@dataclass
class Looped:
    steps: list[Callable[..., Any]]
    pil: bool

    def __call__(self, batch: Any, targets: Targets | None) -> Any:
        device = getattr(batch[0], "device", "cpu")
        results = []
        for number, sample in enumerate(moved(batch, "cpu")):
            if self.pil:
                from torchvision.transforms.functional import to_pil_image

                sample = to_pil_image(sample)
            target = moved(targets.each[number], "cpu") if targets else None
            for step in self.steps:
                sample, target = (
                    (step(sample), None) if target is None else _paired(step, sample, target)
                )
            results.append(_plain(sample))
            if targets:
                targets.each[number] = moved(target, device)
        ragged = len({getattr(result, "shape", None) for result in results}) > 1
        return moved(results if targets or ragged else default_collate(results), device)


def _paired(step: Any, image: Any, target: Target) -> tuple[Any, Target]:
    if is_v2(step):
        return _through_v2(step, image, target)
    if name_of(step):
        return step(image), target
    result = step(image, target)
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise UsageError(f"On COCO a transform returns (image, target), and {step!r} did not.")
    return result[0], result[1]


def _through_v2(step: Any, image: Any, target: Target) -> tuple[Any, Target]:
    from torchvision import tv_tensors

    size = image.size[::-1] if is_pil(image) else tuple(image.shape[-2:])
    given = dict(target)
    for prefix in PER_OBJECT:
        if (key := f"{prefix}boxes") in given:
            given[key] = tv_tensors.BoundingBoxes(given[key], format="XYXY", canvas_size=size)
        if (key := f"{prefix}masks") in given:
            given[key] = tv_tensors.Mask(given[key])
    if "labels" in target:  # numbered, to see which objects the step drops
        given["labels"] = torch.arange(len(target["labels"]))
    image, result = step(image if is_pil(image) else tv_tensors.Image(image), given)
    result = {key: _plain(value) for key, value in result.items()}
    if "labels" in target:
        kept = result["labels"]
        followers = {"labels", "keypoints", "area", "iscrowd"} & set(target)
        result.update({key: target[key][kept] for key in followers})
        if {"boxes", "keypoints"} <= set(target) and not result["boxes"].equal(
            target["boxes"][kept]
        ):
            raise UsageError(
                f"{type(step).__name__} moves boxes but not COCO's keypoints. Use the crops, flip"
                " and resize of shardload.transforms, or select() the fields without keypoints."
            )
    return _plain(image) if isinstance(image, torch.Tensor) else image, result


def _plain(value: Any) -> Any:
    if is_pil(value):
        return as_tensor(value)
    return value.as_subclass(torch.Tensor) if isinstance(value, torch.Tensor) else value
