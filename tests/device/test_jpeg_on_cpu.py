"""The JPEG kernels against Pillow, compiled as C++ under the address sanitizer."""

import io
import os
import subprocess
from contextlib import suppress

import numpy as np
import pytest
from PIL import Image
from support import cuda_on_cpu, public
from support.jpegs import by_pillow, damaged_files, grainy, saved, sound_files, with_frame

from shardload._codecs import pictures
from shardload._codecs.frames import frames_of
from shardload._device.kernels import jpeg
from shardload._store.copying import Spans
from shardload._store.fields import offsets_of

MUTATIONS = int(os.environ.get("SHARDLOAD_TEST_MUTATIONS", "800"))


@pytest.fixture(scope="module")
def program():
    sizes = [
        f"-D{name}_BYTES={getattr(jpeg, f'_{name}_BYTES')}" for name in ("LINK", "PICTURE", "CHUNK")
    ]
    return cuda_on_cpu.compiled(cuda_on_cpu.HERE / "jpeg_on_cpu.cpp", "-fsanitize=address", *sizes)


def frames(files):
    joined, ends = np.frombuffer(b"".join(files), np.uint8), offsets_of([*map(len, files)])
    return frames_of(Spans(joined.ctypes.data + ends[:-1], np.diff(ends), ends[1:], joined))


def orientation_of(file):
    with suppress(pictures.BadPicture):
        return pictures.header(io.BytesIO(file)).orientation
    return 1


def decoded(program, files, random=None):
    """For each file, a random window or all of it, and its pixels. None where it is in doubt."""
    given, windows = [], []
    for number, (file, frame) in enumerate(zip(files, frames(files), strict=True)):
        turn = np.array(pictures.TURNS[orientation_of(file)])
        size, corner = frame[1::-1] if turn[0] else frame[:2], np.zeros(2, np.int64)
        if random:
            size = random.integers(1, size - (corner := random.integers(size)) + 1)
        windows.append([*corner, *size])
        one = [number, len(file)], frame, turn, windows[-1], 0
        job, needs = jpeg.planned(jpeg.Jpegs(*(np.array([x]) for x in one)))
        given += np.array([*job[0], *needs[0]]).tobytes(), file
    options = {"env": {"ASAN_OPTIONS": "detect_leaks=0"}, "capture_output": True, "timeout": 250}
    done = subprocess.run([program], input=b"".join(given), **options)
    assert done.returncode == 0, done.stderr.decode()
    out = io.BytesIO(done.stdout)
    for top, left, height, width in windows:
        doubt, pixels = out.read(1)[0], np.frombuffer(out.read(3 * height * width), np.uint8)
        window = np.s_[:, top : top + height, left : left + width]
        yield window, None if doubt else pixels.reshape(3, height, width)


def wrong_among(program, files, random=None):
    assert frames([*files.values()])[:, 2].all()
    pairs = zip(files.items(), decoded(program, [*files.values()], random), strict=True)
    return [
        name
        for (name, file), (window, pixels) in pairs
        if not np.array_equal(pixels, by_pillow(file)[window])
    ]


@pytest.mark.parametrize("seed", [None, 0, 1])
def test_every_kind_of_file_and_any_window_of_it_equals_pillows(program, seed):
    assert not wrong_among(program, sound_files(), seed is not None and np.random.default_rng(seed))


def test_real_photos_equal_pillows(program):
    files = {path.name: path.read_bytes() for path in sorted(public("photos").iterdir())[::4]}
    assert not wrong_among(program, files)


@pytest.mark.filterwarnings("ignore")
def test_damage_leads_to_doubt_or_to_pillows_pixels_and_never_to_a_bad_access(program):
    files = [*damaged_files(MUTATIONS)]
    pairs = zip(files, frames(files), strict=True)
    files = [file for file, frame in pairs if frame[2] and frame[0] * frame[1] < 200_000]
    doubted = equal = 0
    found = decoded(program, files, np.random.default_rng(0))
    for number, (file, (window, pixels)) in enumerate(zip(files, found, strict=True)):
        doubted += pixels is None
        with suppress(*pictures.DAMAGE):  # such as a lost last marker, which changes no pixel
            assert pixels is None or np.array_equal(pixels, by_pillow(file)[window]), number
            equal += pixels is not None
    assert min(doubted, equal) > MUTATIONS / 5 and doubted + equal > 0.95 * len(files)


def test_what_the_gpu_cannot_decode_shows_in_the_header_or_is_doubted(program):
    picture, png = grainy(30, 40), io.BytesIO()
    picture.save(png, "PNG")
    by_header = [
        saved(picture, progressive=True),
        saved(picture.convert("CMYK")),
        with_frame(saved(picture), 30, 40, 0x31),
        png.getvalue(),
        saved(picture)[:100],
        b"",
    ]
    assert frames(by_header)[:, :3].tolist() == [[30, 40, 0]] * 3 + [[0, 0, 0]] * 3
    file = saved(picture)
    without_tables = file[: file.index(b"\xff\xc4")] + file[file.index(b"\xff\xda") :]
    assert Image.open(io.BytesIO(without_tables)).load()
    doubted = decoded(program, [without_tables, file[:-100], file[:-100] + b"\xff" * 200_000])
    assert [pixels for _, pixels in doubted] == [None] * 3
