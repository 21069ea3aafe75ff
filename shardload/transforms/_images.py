"""What the transforms of pictures share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch

from shardload._errors import UsageError
from shardload.transforms._base import Draws, Transform

#: One tensor of shape (N, C, H, W), or a list of pictures whose sizes may differ.
Images: TypeAlias = torch.Tensor | list[torch.Tensor]
Target: TypeAlias = dict[str, Any]


@dataclass(frozen=True)
class Targets:
    """A target for each picture. Transforms replace the entries of these dicts."""

    each: list[Target]
    keypoint_names: Sequence[Sequence[str]] = ()  # of each class that has any


class ImageTransform(Transform):
    def on_batch(self, batch: Any, draws: Draws, targets: Targets | None = None) -> Any:
        raise NotImplementedError

    def forward(self, image: Any, target: Target | None = None) -> Any:
        """Outside the loader: for one picture or a batch, drawing from torch's generator."""
        image = as_tensor(image)
        batch = (image if image.ndim == 4 else image[None]).clone()
        draws = Draws(int(torch.randint(1 << 62, (), device="cpu")), np.arange(len(batch)))
        targets = None if target is None else Targets([dict(target)])
        batch = self.on_batch(batch, draws, targets)
        result = batch if image.ndim == 4 else batch[0]
        return (result, targets.each[0]) if targets else result

    def extra_repr(self) -> str:
        shown = {k: v for k, v in vars(self).items() if k[0] != "_" and k != "training"}
        return ", ".join(f"{name}={value}" for name, value in shown.items())


def is_pil(image: Any) -> bool:
    return hasattr(image, "getbands")


def as_tensor(image: Any) -> torch.Tensor:
    if not is_pil(image):
        return torch.as_tensor(image)
    return torch.from_numpy(np.atleast_3d(image).transpose(2, 0, 1).copy())


def channels_last(shape: Sequence[int]) -> bool:
    return len(shape) == 3 and shape[0] > 4 and shape[2] in (1, 3, 4)


def sizes_of(images: Images, user: object) -> np.ndarray:
    """Each picture's height and width."""
    dense = isinstance(images, torch.Tensor)
    for image in images[:1] if dense else images:
        shape = tuple(image.shape) if isinstance(image, torch.Tensor) else ()
        if len(shape) != 3 or channels_last(shape):
            raise UsageError(
                f"{user} takes pictures of shape (channels, height, width), and a sample is"
                f" {shape or type(image).__name__}. Store them with the channels first."
            )
    if isinstance(images, torch.Tensor):
        return np.broadcast_to(images.shape[2:], (len(images), 2))
    return np.array([image.shape[1:] for image in images], np.int64).reshape(-1, 2)


def beside(tensor: torch.Tensor, values: Any, dtype: torch.dtype | None = None) -> torch.Tensor:
    """Numbers on the tensor's device, without waiting for its stream."""
    numbers = torch.tensor(values, dtype=dtype, device="cpu")
    if tensor.is_cuda and numbers.nbytes > 1 << 15:  # CUDA may wait with a large pageable copy
        numbers = numbers.pin_memory()
    return numbers.to(tensor.device, non_blocking=True)
