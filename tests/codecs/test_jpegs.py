"""Photos that a GPU decodes, through the loader, against Pillow."""

import io

import numpy as np
import pytest
import simplejpeg
import torch
from PIL import Image
from support import DEVICES, public
from support.jpegs import by_pillow, damaged_files, grainy, saved, sound_files
from support.pictures import scene

import shardload
from shardload import DataLoader, StorageError
from shardload import transforms as T
from shardload._codecs import pictures
from shardload._codecs.photos import Photos
from shardload._device.kernels import jpeg

ROUTES = pytest.mark.parametrize("read", ["direct", "staged"])


def stored(folder, files, **options):
    return shardload.convert([(file, n) for n, file in enumerate(files)], folder, **options)


def stored_unchecked(folder, files, monkeypatch):
    """As if they had been damaged since, or had passed an earlier release's check."""
    with monkeypatch.context() as patched:
        patched.setattr(pictures, "check", lambda data: None)
        patched.setattr(pictures, "header", lambda file: pictures.Header(1, len(file.read()), 1))
        patched.setattr(simplejpeg, "decode_jpeg", lambda *arguments, **keywords: None)
        return stored(folder, files)


def assert_as_pillow(ds, files, batch_size=50, **options):
    for images, numbers in DataLoader(ds, batch_size, shuffle=True, device="cuda", **options):
        for image, number in zip(images, numbers.tolist(), strict=True):
            assert np.array_equal(image.cpu(), by_pillow(files[number])), number


@pytest.fixture
def by_cpu(monkeypatch):
    """The files that have gone to Pillow."""
    seen, pixels = [], Photos._pixels

    def noted(photos, number, *rows):
        seen.append(photos._files.views()[number])
        return pixels(photos, number, *rows)

    monkeypatch.setattr(Photos, "_pixels", noted)
    return seen


@pytest.mark.gpu
@ROUTES
def test_every_kind_of_file_equals_pillows(tmp_path, read, by_cpu):
    files = [*sound_files().values()]
    assert_as_pillow(stored(tmp_path, files, shard_size="200kB"), files, read=read)
    assert not by_cpu


@pytest.mark.gpu
@ROUTES
def test_real_photos_equal_pillows(tmp_path, read, by_cpu):
    paths = [*public("photos").iterdir(), *public("images").glob("exif*")]
    files = [path.read_bytes() for path in paths]
    assert_as_pillow(stored(tmp_path, files), files, read=read)
    assert not by_cpu


@pytest.mark.gpu
@pytest.mark.slow
def test_50_megapixels_equal_pillows(tmp_path, by_cpu):
    page = Image.new("RGB", (8660, 5773), "white")
    page.paste(grainy(900, 900), (4000, 3000))
    files = [saved(grainy(1200, 1500).resize(page.size), quality=93), saved(page)]
    assert_as_pillow(stored(tmp_path, files), files)
    assert not by_cpu


@pytest.mark.gpu
@ROUTES
@pytest.mark.parametrize("step", [T.RandomResizedCrop(24), T.Resize(20, "bicubic", 50)], ids=str)
def test_decoding_only_the_crop_changes_no_pixel(tmp_path, read, step, monkeypatch):
    png = io.BytesIO()
    scene(30, 44).save(png, "PNG")
    others = png.getvalue(), saved(grainy(50, 41), progressive=True)
    ds = stored(tmp_path, [*others, *sound_files().values(), *others])
    monkeypatch.setattr(jpeg, "_SCRATCH_BYTES", 100_000)  # for several launches
    options = {"device": "cuda", "seed": 0, "transform": [step, T.ToFloat()]}
    ((expected, _),) = DataLoader(ds, len(ds), decode="cpu", **options)
    ((found, _),) = DataLoader(ds, len(ds), read=read, **options)
    assert type(found) is type(expected)
    assert all(one.cpu().equal(other.cpu()) for one, other in zip(found, expected, strict=True))


@pytest.mark.gpu
@pytest.mark.parametrize("steps", [[], [T.Resize(20)]], ids=str)
def test_photos_of_one_size_are_one_tensor_also_in_a_join(tmp_path, steps):
    one, other = (stored(tmp_path / str(n), [saved(grainy(30, 40, n))] * 3) for n in (0, 1))
    for ds in (one, one + other):
        found, expected = (
            next(iter(DataLoader(ds, 6, device="cuda", decode=how, transform=steps)))[0]
            for how in ("auto", "cpu")
        )
        assert found.cpu().equal(expected.cpu())


@pytest.mark.gpu
@ROUTES
def test_a_doubted_file_goes_to_pillow_alone(tmp_path, read, by_cpu):
    files = [saved(grainy(30 + n, 40)) for n in range(6)]
    files[4] = files[4][: files[4].index(b"\xff\xc4")] + files[4][files[4].index(b"\xff\xda") :]
    assert_as_pillow(stored(tmp_path, files), files, read=read)
    assert [bytes(data) for data in by_cpu] == [files[4]]


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore")
def test_damaged_files_give_pillows_pixels_or_an_error(tmp_path, monkeypatch):
    sound, broken = [], []
    for file in damaged_files(400):
        try:
            found = pictures.decode(file)
        except pictures.BadPicture:
            broken.append(file)
        else:
            sound += [file] * (found.size < 100_000)
    assert_as_pillow(stored_unchecked(tmp_path / "sound", sound, monkeypatch), sound)
    ds, errors = stored_unchecked(tmp_path / "broken", [*sound[:200], *broken], monkeypatch), 0
    for row in range(200, len(ds)):
        try:
            list(DataLoader(ds.subset([0, row]), 2, device="cuda", read="staged"))
        except StorageError as error:
            errors += f"row {row} of" in str(error)
    assert errors > 0.7 * len(broken)  # the others have lost no pixel


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("steps", [[], [T.Resize((8, 8))]], ids=str)
def test_a_cut_file_is_named_by_its_row(tmp_path, device, steps, monkeypatch):
    files = [saved(grainy(30 + n, 40)) for n in range(4)]
    ds = stored_unchecked(tmp_path, [*files, files[0][:-200]], monkeypatch)
    with pytest.raises(StorageError, match=r"photo in row 4 of the split 'train' in .* is damaged"):
        list(DataLoader(ds.subset([4, 2]), 2, device=device, transform=steps))


@pytest.mark.gpu
@ROUTES
def test_no_memory_is_reused_while_a_busy_gpu_still_reads_it(tmp_path, read):
    files = [saved(scene(480 + n, 640, n), subsampling=0) for n in range(8)]
    photos = stored(tmp_path, files).subset(np.arange(3000) % 8)
    expected = {480 + n: torch.from_numpy(by_pillow(file)).cuda() for n, file in enumerate(files)}
    sentinel = torch.full((3, 488, 640), 7, dtype=torch.uint8, device="cuda")
    faults = torch.zeros((), dtype=torch.int64, device="cuda")
    for images, _ in DataLoader(photos, 2, device="cuda", read=read):
        copies = sentinel.clone(), sentinel.clone(), sentinel.clone()
        torch.cuda._sleep(1_000_000)  # so that the kernels below are still queued when we free
        faults += sum((image != expected[image.shape[1]]).any() for image in images)
        faults += sum((one != sentinel).any() for one in copies)
        del copies
    assert not faults.item()
