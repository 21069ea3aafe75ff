"""Image files in, uint8 RGB tensors on the device out."""

import threading
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch

from shardload._errors import StorageError
from shardload._loading.transfer import Transfer
from shardload._store import pictures
from shardload._store.shard import REMEDY

_RGB = 3  # torchvision's ImageReadMode


def decode(
    files: Sequence[np.ndarray], orientations: Sequence[int], transfer: Transfer
) -> list[torch.Tensor]:
    """Each of shape (3, height, width), and ready on the current stream."""
    if not pictures.TURNS.keys() >= set(orientations):
        raise StorageError(f"A shard is damaged: a photo's orientation is not 1 to 8. {REMEDY}")
    done: dict[int, torch.Tensor] = {}
    if transfer.device.type == "cuda" and transfer.decode == "auto":
        plain = [i for i, file in enumerate(files) if pictures.is_plain_jpeg(file.data)]
        decoded = gpu_decoder.decode([files[i] for i in plain], transfer.device) if plain else []
        done = {i: image for i, image in zip(plain, decoded, strict=True) if image is not None}
    return [
        _turned(done[i], orientation) if i in done else _with_pillow(file, orientation, transfer)
        for i, (file, orientation) in enumerate(zip(files, orientations, strict=True))
    ]


class GpuDecoder:
    """nvJPEG, kept from overwriting memory that is still in use.

    torchvision takes its outputs from the current stream's pool of freed memory, and fills them
    on another stream without waiting for the kernels that still read it. So we call it on a stream
    that does nothing else, whose pool gets memory back only once every user is done with it.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._stream: torch.cuda.Stream | None = None

    def decode(self, files: list[np.ndarray], device: torch.device) -> list[torch.Tensor | None]:
        """None for a file that nvJPEG refuses."""
        with self._lock:
            # One GPU decodes for all, as torchvision rebuilds its decoder for each other device.
            stream = self._stream = self._stream or torch.cuda.Stream(device, priority=-1)
            with torch.cuda.stream(stream):
                stream.synchronize()
                images = _with_nvjpeg(files, stream.device)
        user = torch.cuda.current_stream(stream.device)
        user.wait_stream(stream)
        for image in images:
            if image is not None:
                image.record_stream(user)
        return [None if image is None else image.to(device) for image in images]


gpu_decoder = GpuDecoder()


def _with_nvjpeg(files: list[np.ndarray], device: torch.device) -> list[torch.Tensor | None]:
    if (operator := _nvjpeg()) is None:
        return [None] * len(files)
    try:
        return operator([torch.from_numpy(file) for file in files], _RGB, device)
    except RuntimeError:  # one file fails the whole call
        if len(files) == 1:
            return [None]
    return [image for file in files for image in _with_nvjpeg([file], device)]


@cache
def _nvjpeg() -> Any:
    """The operator behind `decode_jpeg`. torchvision plans to drop both; Pillow then serves."""
    import torchvision.io  # noqa: F401 (it registers the operator)

    return getattr(torch.ops.image, "decode_jpegs_cuda", None)


def _with_pillow(file: np.ndarray, orientation: int, transfer: Transfer) -> torch.Tensor:
    try:
        pixels = pictures.decode(file.data, orientation)
    except pictures.BadPicture as fault:
        raise StorageError(f"A stored photo {fault}. Run `shardload verify` on it.") from None
    planes = transfer.allocate((3, *pixels.shape[:2]), pixels.dtype)
    planes[...] = pixels.transpose(2, 0, 1)
    return transfer.send(planes)


def _turned(image: torch.Tensor, orientation: int) -> torch.Tensor:
    if orientation == 1:
        return image
    swap, *mirrors = pictures.TURNS[orientation]
    axes = [axis for axis, mirror in enumerate(mirrors, 1) if mirror]
    return (image.mT if swap else image).flip(axes).contiguous()
