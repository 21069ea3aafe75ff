"""What the headers of many JPEGs say, found for all of them at once."""

import numpy as np

from shardload._codecs import pictures
from shardload._device.kernels import jpeg
from shardload._store.copying import Spans, memory_as_table

_FRAME_BYTES, _MOST_SEGMENTS, _MAX_SIDE = 19, 300, 65_500
_IS_FRAME = np.isin(np.arange(256), (0xC0, 0xC1, 0xC2))
_PRECEDES_FRAME = np.isin(np.arange(-0xFF00, 256), (0xC4, 0xDB, 0xDD, *range(0xE0, 0xF0), 0xFE))


def frames_of(files: Spans) -> np.ndarray:
    """Each JPEG's height, width and sampling, and where in it the segment with those starts.

    The sampling is 0 where a GPU cannot decode it, the start too unless it has one or three
    components, and all where Pillow must tell the size.
    """
    found = np.zeros((len(files), _FRAME_BYTES), np.uint8)
    offsets = np.zeros(len(files), np.int64)
    if len(numbers := np.flatnonzero(files.sizes >= _FRAME_BYTES)):
        starts, lowest = files.starts[numbers], int(files.starts[numbers].min())
        places, lasts = starts - lowest, starts - lowest + files.sizes[numbers] - _FRAME_BYTES
        memory = memory_as_table(lowest, int(lasts.max()) + 1, _FRAME_BYTES, files.keep)
        heads = memory[:, :4].view(">u4")[:, 0]  # a marker and a length, at any byte
        left = np.flatnonzero(is_jpeg := heads[places] >> 16 == 0xFFD8)
        places += 2
        for _ in range(_MOST_SEGMENTS):
            if not len(left := left[places[left] <= lasts[left]]):
                break
            head = heads[places[left]]
            left = left[goes_on := _PRECEDES_FRAME[head >> 16]]
            places[left] += (head[goes_on] & 0xFFFF) + 2
        is_jpeg &= places <= lasts
        found[numbers[is_jpeg]] = memory[places[is_jpeg]]
        offsets[numbers] = places + lowest - starts
    sides, count = found[:, 5:9].view(">u2").astype(np.int64), found[:, 9]
    sound = _IS_FRAME[found[:, 1]] & (found[:, 0] == 0xFF) & (found[:, 4] == 8)
    area, longer = sides[:, 0] * sides[:, 1], np.maximum(*sides.T)
    sound &= (area > 0) & (area <= pictures.MAX_PIXELS) & (longer <= _MAX_SIDE)
    sampling = np.where(count == 1, 0x11, jpeg.sampling_of(found[:, 11::3]) * (count == 3))
    sampling *= (found[:, 1] != 0xC2) & (files.sizes <= jpeg.MAX_FILE_BYTES)
    offsets *= (count == 1) | (count == 3)
    return np.column_stack([sides, sampling, offsets]) * sound[:, None]
