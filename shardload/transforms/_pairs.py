"""A picture and its mask or target through a step that is not ours."""

import inspect
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from shardload._base.errors import UsageError
from shardload._views.parts import Part, covers, is_pil, role_on_grid
from shardload.transforms._forms import as_form, as_tensor, plain
from shardload.transforms._steps import (
    chosen_types,
    declared,
    innermost,
    is_albumentations,
    is_v2,
    keeps_places,
    may_move,
    name_of,
)

#: v2's steps that only move pixels. Any other gets a layer as a mask, lest it change its colours.
_ONLY_MOVING = {
    *("RandomHorizontalFlip", "RandomVerticalFlip", "Resize", "CenterCrop", "RandomResizedCrop"),
    *("Pad", "RandomZoomOut", "RandomRotation", "RandomAffine", "RandomCrop", "RandomPerspective"),
    *("ElasticTransform", "RandomIoUCrop", "ScaleJitter", "RandomShortestSize", "RandomResize"),
}
_WITHOUT_MASKS = {
    *("FiveCrop", "TenCrop", "AugMix", "AutoAugment", "RandAugment", "TrivialAugmentWide"),
    "UniformTemporalSubsample",
}
_PROBE = "shardload's probe"
_TERMS = "format", "clamping_mode"  # the second from torchvision 0.23


def through(
    step: Any, image: Any, followers: list[Any], parts: Sequence[Part], box_terms: dict[str, Any]
) -> tuple[Any, list[Any]]:
    """Calls the step as its kind is called. `followers` are the values of `parts`."""
    if is_albumentations(step):
        return _through_albumentations(step, image, followers)
    target = next((n for n, part in enumerate(parts) if part.entries), None)
    if parts and is_v2(step) and (target is not None or not _is_opaque_lambda(step)):
        return _through_v2(step, image, followers, parts, target, box_terms)
    if target is None or name_of(step):
        return step(image), followers
    result = step(image, followers[target])
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise UsageError(
            f"On detection data a transform returns (image, target), and {step!r} did not."
        )
    return result[0], [*followers[:target], result[1], *followers[target + 1 :]]


def _is_opaque_lambda(step: Any) -> bool:
    """Nothing shows that it is meant for more than the picture."""
    return name_of(step) == "Lambda" and not (chosen_types(step) or may_move(step))


def _through_v2(
    step: Any,
    image: Any,
    followers: list[Any],
    parts: Sequence[Part],
    at: int | None,
    box_terms: dict[str, Any],
) -> tuple[Any, list[Any]]:
    """v2 knows a part's role by its class. `at` is the place of any target, and `box_terms` keeps
    the boxes' format between steps."""
    from torchvision import tv_tensors

    followers, before = list(followers), image
    if isinstance(image, torch.Tensor):
        image = (tv_tensors.Video if image.ndim > 3 else tv_tensors.Image)(image)
    if at is not None:
        # Other fields go along as entries, whose keys tell a mask.
        keys = {n: f"shardload's {part.role} {n}" for n, part in enumerate(parts) if n != at}
        target = followers[at] | {key: followers[n] for n, key in keys.items()}
        image, followers[at] = _with_target(step, image, target, parts[at].entries, box_terms)
        for n, key in keys.items():
            followers[n] = followers[at].pop(key)
    elif places := [n for n, part in enumerate(parts) if part.role == "mask" or may_move(step)]:
        given = tuple(_declared(step, as_tensor(followers[n]), parts[n].role) for n in places)
        image, result = step(image, given if given[1:] else given[0])
        for place, value in zip(places, result if given[1:] else [result], strict=True):
            followers[place] = _as_deep_as(followers[place], value)
    else:
        image = step(image)
    if isinstance(image, torch.Tensor) and len(image) == 1 and name_of(step) != "ToImage":
        image = _as_deep_as(before, image)
    return plain(image) if isinstance(image, torch.Tensor) else image, plain(followers)


def _declared(step: Any, value: torch.Tensor, role: str) -> torch.Tensor:
    from torchvision import tv_tensors

    smooth = role == "layer" and all(name_of(each) in _ONLY_MOVING for each in innermost([step]))
    return tv_tensors.Image(value) if smooth else tv_tensors.Mask(value)


def _as_deep_as(before: Any, after: Any) -> Any:
    """v2 gives a channel to a picture that has none."""
    return plain(after)[0] if getattr(before, "ndim", 0) == 2 < after.ndim else after


def _with_target(
    step: Any, image: Any, target: dict[str, Any], entries: Sequence[Part], terms: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    from torchvision import tv_tensors

    size = image.size[::-1] if is_pil(image) else tuple(image.shape[-2:])
    given, present = dict(target), {entry.name: entry for entry in entries if entry.name in target}
    for key, entry in present.items():
        if entry.role == "boxes" and not isinstance(given[key], tv_tensors.BoundingBoxes):
            known = {"format": "XYXY", **terms}
            given[key] = tv_tensors.BoundingBoxes(given[key], canvas_size=size, **known)
        elif entry.role == "mask" and entry.objects:
            given[key] = tv_tensors.Mask(given[key])
    # Only if they may move, as v2 would drop rows of the whole picture's mask along with boxes.
    others = target.keys() - {entry.name for entry in entries if entry.objects}
    on_grid = [key for key in others if covers(target[key], size) and _may_move(step)]
    given |= {key: _declared(step, target[key], role_on_grid(key, target[key])) for key in on_grid}
    if labels := present.get("labels"):  # v2 drops these with their boxes, so we number them
        given["labels"] = torch.arange(len(target["labels"]))
    # v2's keypoints have no visibility and no left and right, so it only gets stand-ins for ours.
    probe = None
    if any(entry.role == "keypoints" for entry in present.values()) and _may_move(step):
        probe, given[_PROBE] = plain(_probe(size)), _probe(size)
    image, result = step(image, given)
    result = dict(result) | {key: _as_deep_as(target[key], result[key]) for key in on_grid}
    if probe is not None:
        after = plain(result.pop(_PROBE))
        if after.shape != probe.shape or not torch.allclose(after, probe):
            raise _left_behind(step)
    for boxes in (x for x in result.values() if isinstance(x, tv_tensors.BoundingBoxes)):
        terms.update({key: getattr(boxes, key) for key in _TERMS if hasattr(boxes, key)})
    if labels:
        kept, alike = result["labels"], [e for e in present.values() if e.objects == labels.objects]
        unseen = [entry.name for entry in alike if entry.role not in ("boxes", "mask")]
        in_step = (key for key in unseen if len(target[key]) == len(target["labels"]))
        result.update({key: target[key][kept] for key in in_step})
        # A user's own class may know of boxes alone.
        own = probe is not None and not name_of(step)
        if own and not all(
            result[e.name].equal(target[e.name][kept]) for e in alike if e.role == "boxes"
        ):
            raise _left_behind(step)
    return image, result


def _probe(size: tuple[int, ...]) -> torch.Tensor:
    """It changes if pixels move. Before torchvision 0.23, v2 has no class for keypoints."""
    from torchvision import tv_tensors

    if not hasattr(tv_tensors, "KeyPoints"):
        return tv_tensors.Mask((torch.arange(size[0] * size[1]) % 251).view(1, *size).byte())
    points = torch.tensor([[0.1, 0.2], [0.7, 0.4], [0.3, 0.6]]) * torch.tensor(size[::-1])
    return tv_tensors.KeyPoints(points, canvas_size=size)


def _may_move(step: Any) -> bool:
    return not keeps_places(step) and "BoundingBox" not in name_of(step)


def _left_behind(step: Any) -> UsageError:
    return UsageError(
        f"{type(step).__name__} moves the picture but not COCO's keypoints. Use the geometry of"
        " shardload.transforms, or select() the fields without keypoints."
    )


def _through_albumentations(
    step: Any, image: np.ndarray, masks: list[Any]
) -> tuple[Any, list[Any]]:
    if image.ndim > 3:
        raise UsageError(
            f"Albumentations takes one picture, and a sample has the shape {image.shape}. Use the"
            " steps of shardload.transforms or torchvision's v2, which take clips."
        )
    if not masks:
        return step(image=image)["image"], []
    if masks[1:] or (mask := as_tensor(masks[0])).shape[:-2] not in ((), (1,)):
        found = f"{len(masks)} fields" if masks[1:] else (*mask.shape,)
        raise UsageError(
            f"Albumentations takes a mask of shape (height, width), and this is {found}."
            " Use torchvision.transforms.v2 or shardload's transforms, or call it from a function"
            " to change the picture alone."
        )
    # OpenCV has no 64-bit integers and no booleans.
    narrow = mask.int() if mask.dtype in (torch.int64, torch.bool) else mask
    result = step(image=image, mask=narrow.numpy().reshape(mask.shape[-2:]))
    moved = as_form(result["mask"], "tensor").to(mask.dtype)
    return result["image"], [moved.reshape(*mask.shape[:-2], *moved.shape)]


def with_roles(parts: Sequence[Part], steps: Any, apart: Collection[int] = ()) -> tuple[Part, ...]:
    """If these steps move pixels, all on the picture's grid follows, but for the places `apart`."""
    found, moving, for_masks = list(parts), may_move(steps), "Mask" in chosen_types(steps)
    for place, part in enumerate(parts):
        if place in apart and not part.entries:
            found[place] = replace(part, role="plain")
        elif (moving or (for_masks and part.placement == "mask")) and not part.follows_picture:
            if part.placement == "unknown":
                name = part.name or place
                raise UsageError(
                    f"These steps move the picture, and cannot move field {name!r} with it."
                    " They move masks that end in its height and width, and the boxes of converted"
                    ' samples (picture, {"boxes": ..., "labels": ...}). Leave the field out, or add'
                    f" {{{name!r}: []}} to the loader's steps to keep it as it is."
                )
            found[place] = replace(part, role=part.placement or part.role)
    return tuple(found)


def check_followers(step: Any, parts: Sequence[Part]) -> None:
    """Whether the step can take along the parts that follow the picture."""
    step, _ = declared(step)
    name = name_of(step)
    if not any(part.entries for part in parts):
        unable = not is_v2(step) or any(name_of(x) in _WITHOUT_MASKS for x in innermost([step]))
        if unable and may_move(step) and not is_albumentations(step):
            field = next(x.name or n for n, x in enumerate(parts) if n and x.follows_picture)
            raise UsageError(
                f"{getattr(step, '__name__', type(step).__name__)} could move a picture from under"
                f" its mask or other field, {field!r}. Use the geometry of shardload.transforms, or"
                " a step of torchvision.transforms.v2 that takes masks. To change the picture"
                " alone, call it from a function."
            )
    elif is_v2(step) or keeps_places(step):
        return
    elif name:
        raise UsageError(
            f"{name} of torchvision.transforms could move a picture from under its boxes. Use"
            " its namesake in torchvision.transforms.v2."
        )
    elif is_albumentations(step):
        raise UsageError(
            "Albumentations cannot be given a detection target as it is. Call it from a function"
            ' of (image, target), and pass PerSample(function, takes="numpy").'
        )
    else:
        try:
            with suppress(ValueError):  # a built-in may have no signature
                inspect.signature(step).bind("image", "target")
        except TypeError:
            raise UsageError(
                f"On detection data a transform takes (image, target); {step!r} does not."
            ) from None
