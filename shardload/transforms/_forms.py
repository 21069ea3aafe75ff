"""A picture as a PIL image, a tensor with the channels first, or an array with them last."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from traceback import walk_tb
from typing import Any, NoReturn

import numpy as np
import torch

from shardload._base.errors import UsageError
from shardload._codecs.stored import Photo
from shardload._views.parts import channels_last, is_pil
from shardload.transforms._steps import comes_from

FORMS = ("pil", "tensor", "numpy")


def is_stored_picture(value: Any) -> bool:
    """Whether torchvision's data sets would have given it as a PIL image."""
    if not isinstance(value, torch.Tensor):
        return isinstance(value, Photo)
    shape = value.shape
    shaped = len(shape) == 2 or (
        len(shape) == 3 and (shape[0] in (1, 3, 4) or channels_last(shape))
    )
    return shaped and value.dtype == torch.uint8


def has_channels_first(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.ndim == 3 and not channels_last(value.shape)


def as_form(value: Any, form: str) -> Any:
    value = value.decoded() if isinstance(value, Photo) else value
    if not (is_pil(value) or isinstance(value, torch.Tensor | np.ndarray)):
        raise UsageError(
            f"A step takes a picture as {form!r}, and got a {type(value).__name__}. Put it before"
            " the step that makes those."
        )
    return {"pil": _as_pil, "tensor": _as_tensor, "numpy": _as_array}[form](value)


def as_tensor(value: Any) -> torch.Tensor:
    """Unlike `as_form`, it leaves an array's axes as they are."""
    if isinstance(value, np.ndarray):
        return torch.from_numpy(value.copy())
    return _as_tensor(value) if is_pil(value) else torch.as_tensor(value)


def _as_tensor(value: Any) -> torch.Tensor:
    if is_pil(value):
        return torch.from_numpy(np.atleast_3d(value).transpose(2, 0, 1).copy())
    if isinstance(value, np.ndarray):
        first = value.ndim != 3 or (value.shape[0] <= 4 < value.shape[2])
        return torch.from_numpy((value if first else value.transpose(2, 0, 1)).copy())
    return value


def _as_array(value: Any) -> np.ndarray:
    if isinstance(value, torch.Tensor):
        first = value.ndim == 3 and not channels_last(value.shape)
        return np.array((value.permute(1, 2, 0) if first else value).numpy(), order="C")
    return np.array(value) if is_pil(value) else value


def _as_pil(value: Any) -> Any:
    if is_pil(value):
        return value
    if isinstance(value, torch.Tensor) and channels_last(value.shape):
        value = value.numpy()
    if value.dtype == torch.uint8 and value.ndim == 3 and len(value) == 3:
        from PIL import Image

        # Several times quicker than interleaving the channels first.
        return Image.merge("RGB", [*map(Image.fromarray, value.contiguous().numpy())])
    from torchvision.transforms.functional import to_pil_image

    return to_pil_image(value)


def plain(value: Any) -> Any:
    """What a step returned, with each picture in it a plain tensor."""
    if is_pil(value):
        return _as_tensor(value)
    if type(value) in (list, tuple):
        return type(value)(map(plain, value))
    if type(value) is dict:
        return {key: plain(each) for key, each in value.items()}
    return value.as_subclass(torch.Tensor) if isinstance(value, torch.Tensor) else value


@contextmanager
def only_as_tensor(picture: torch.Tensor, step: Any, alone: bool) -> Iterator[None]:
    """Refuses a step that does not say what it takes, if it treats a tensor as another form.

    `np.array(picture)` would succeed, with other axes than a PIL image gives. NumPy looks for
    `__array__` on the object, so this one alone is marked, and stays the tensor that it was.
    """
    marks = {"resize": _refuse}  # a deprecated method of tensors, whose error names no cause
    if has_channels_first(picture):
        marks["__array__"] = _refuse
    vars(picture).update(marks)
    try:
        yield
    except Exception as error:
        if not _suggests_another_form(error):
            raise
        name = getattr(step, "__name__", type(step).__name__)
        if isinstance(error, TypeError) and re.search("positional arguments?: '", str(error)):
            raise UsageError(
                f"{name} got only the picture, and raised {error!r}. To change a picture and its"
                " mask together, use torchvision's v2 steps, or call yours from batch_transform=."
            ) from error
        given = name if name.isidentifier() and hasattr(step, "__name__") else "step"
        given = given if alone else "Compose([the step that crops, this step])"
        did = error if isinstance(error, _FormError) else f"raised {error!r}"
        raise UsageError(
            f"{name} got its picture as a tensor of shape {tuple(picture.shape)}, and {did}. If it"
            f' takes a PIL image, pass PerSample({given}, takes="pil"). takes="numpy" gives an'
            ' array with the channels last, and takes="tensor" this tensor.'
        ) from error
    finally:
        for mark in marks:
            vars(picture).pop(mark, None)


class _FormError(Exception):
    pass


def _refuse(*arguments: Any, **named: Any) -> NoReturn:
    raise _FormError("treated it as a PIL image or an array, which have other axes")


def _suggests_another_form(error: Exception) -> bool:
    """Pillow's methods are missing from a tensor, or take other arguments there."""
    if isinstance(error, AttributeError):
        return isinstance(error.obj, torch.Tensor)
    modules = (frame.f_globals.get("__name__", "") for frame, _ in walk_tb(error.__traceback__))
    refused = comes_from(error, "cv2") or any(module.startswith("PIL.") for module in modules)
    return refused or isinstance(error, _FormError | TypeError)
