"""A run's photos, from their files to uint8 RGB tensors on the device, by Pillow."""

from functools import cached_property

import numpy as np
import torch

from shardload._base.memory import for_batches, fresh
from shardload._base.threads import out_of_turn
from shardload._codecs import pictures
from shardload._codecs.frames import frames_of
from shardload._codecs.stored import PhotoBatch, Place, damaged, upright_sizes
from shardload._device.laps import stage
from shardload._device.transfer import Transfer
from shardload._store.copying import Spans

_BYTE = np.dtype(np.uint8)
TURNS = np.array([pictures.TURNS.get(orientation, [False] * 3) for orientation in range(9)])


class Photos(PhotoBatch):
    def __init__(self, files: Spans, orientations: np.ndarray, place: Place, to: Transfer) -> None:
        self._files, self._orientations, self._place, self._to = files, orientations, place, to
        self.stacked = bool(place.reader.schema.details.get("size"))

    @cached_property
    def _frames(self) -> np.ndarray:
        return frames_of(self._files)

    @cached_property
    def sizes(self) -> np.ndarray:  # type: ignore[override]
        swapped = TURNS[self._orientations, :1]
        sizes = np.where(swapped, self._frames[:, 1::-1], self._frames[:, :2])
        if len(some := np.flatnonzero(sizes[:, 0] == 0)):
            others = self._files[some].views()
            sizes[some] = upright_sizes(others, self._orientations[some], self._place.of(some))
        return sizes

    def whole(self) -> torch.Tensor | list[torch.Tensor]:
        images = []
        for number in range(len(self._files)):
            with out_of_turn():
                pixels = self._pixels(number)
                planes = self._to.allocate((3, *pixels.shape[:2]), pixels.dtype)
                planes[...] = pixels.transpose(2, 0, 1)[:3]
            images.append(self._to.send(planes))
        return torch.stack(images) if self.stacked and images else images

    def scaled(
        self, windows: np.ndarray, outputs: np.ndarray, mode: str, stacked: bool
    ) -> torch.Tensor | list[torch.Tensor]:
        shapes = [(3, *output) for output in outputs.tolist()]
        batch = for_batches((len(shapes), *shapes[0]), _BYTE) if stacked else None
        results = [np.empty(shape, _BYTE) for shape in shapes] if batch is None else list(batch)
        room = fresh((4 * int(self.sizes.prod(axis=1).max(initial=0)),), _BYTE)
        scaler, decoding = _Scaler(room, mode), stage("decoding")
        for number, (window, result) in enumerate(zip(windows.tolist(), results, strict=True)):
            with decoding:
                pixels = self._window(number, window, room)
            result[...] = scaler.planes(pixels, window[:2], result.shape[1:])
        return torch.from_numpy(batch) if batch is not None else [*map(torch.from_numpy, results)]

    def _window(self, number: int, window: list[int], room: np.ndarray | None = None) -> np.ndarray:
        top, left, height, width = window
        pixels = self._pixels(number, top + height, room)[top : top + height, left : left + width]
        if pixels.shape[:2] != (height, width):
            raise damaged(self._place.of(number), "is damaged (its header gives two sizes)")
        return pixels

    def _pixels(
        self, number: int, rows: int = pictures.MAX_PIXELS, room: np.ndarray | None = None
    ) -> np.ndarray:
        """At least so many rows. The channels are last; with a fourth, it lies in any `room`."""
        file, orientation, frame = self._listed[number]
        try:
            if orientation == 1:
                return pictures.decode_top(file.data, frame, rows, room)
            return pictures.decode(file.data, orientation)
        except pictures.BadPicture as fault:
            raise damaged(self._place.of(number), fault) from None

    @cached_property
    def _listed(self) -> list[tuple[np.ndarray, int, int]]:
        """All at once, since Python is slow between two photos, and other threads wait for it."""
        each = self._files.views(), self._orientations.tolist(), self._frames[:, 3].tolist()
        return [*zip(*each, strict=True)]


class _Scaler:
    """It uses the same two tensors throughout, since making or freeing one hands over the GIL.

    torch scales with the channels last, and NumPy is the quicker to put them first.
    """

    def __init__(self, room: np.ndarray, mode: str) -> None:
        self._room, self._source = room, torch.from_numpy(room)
        self._scale = getattr(torch.ops.aten, f"_upsample_{mode}2d_aa")
        self._shape: tuple[int, ...] = ()

    def planes(self, pixels: np.ndarray, corner: list[int], size: tuple[int, ...]) -> np.ndarray:
        """Of a window with this top and left, as `_window` gives it. Good until the next call."""
        (height, width, channels), (top, left) = pixels.shape, corner
        if (height, width) == size:
            return pixels.transpose(2, 0, 1)[:3]
        if 1 in (height, width, *size):  # torch errs with channels last, and with three planes
            planes = torch.from_numpy(pixels.transpose(2, 0, 1)[None, [0, 1, 2, 2]].copy())
            return self._scale(planes, size, False).numpy()[0, :3]
        if channels == 3:  # Pillow has decoded it elsewhere
            inside = self._room[: pixels.size].reshape(pixels.shape)
            inside[...] = pixels
            pixels, top, left = inside, 0, 0
        if self._shape != (shape := (1, *size, channels)):
            self._shape, out = shape, np.empty(shape, _BYTE).transpose(0, 3, 1, 2)
            self._out, self._planes = torch.from_numpy(out), out[0, :3]
        pitch = pixels.strides[0]
        strides, start = (height * pitch, 1, pitch, channels), top * pitch + left * channels
        source = self._source.as_strided_((1, channels, height, width), strides, start)
        self._scale.out(source, size, False, out=self._out)
        return self._planes
