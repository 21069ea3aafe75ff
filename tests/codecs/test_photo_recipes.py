"""From photos of any kind and size to crops, against Pillow and torchvision."""

import os

import numpy as np
import pytest
import torch
from PIL import Image
from support import DEVICES, ROOT, python
from support.pictures import chw, distance, save, scene
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as F

import shardload
from shardload import DataLoader
from shardload import transforms as T
from shardload._codecs import pictures
from shardload._codecs.frames import frames_of
from shardload._codecs.photos import _Scaler
from shardload._store.copying import Spans

KINDS = {
    "plain.jpg": (scene(90, 120), {"subsampling": 0}),
    "grey.jpg": (scene(70, 50).convert("L"), {}),
    "cmyk.jpg": (scene(60, 80).convert("CMYK"), {}),
    "progressive.jpg": (scene(100, 64), {"progressive": True, "subsampling": 0}),
    "lossless.png": (scene(33, 47), {}),
    "tiny.jpg": (scene(1, 1), {}),
    "thin.jpg": (scene(2, 900), {}),
    "tall.jpg": (scene(1500, 16), {"subsampling": 0}),
}


@pytest.mark.parametrize("device", DEVICES)
def test_all_kinds_of_picture_work_within_one_batch(tmp_path, device):
    paths = [
        save(image, tmp_path / "in" / name / name, **options)
        for name, (image, options) in sorted(KINDS.items())
    ]
    ds, originals = shardload.convert(tmp_path / "in"), [chw(Image.open(p)) for p in paths]

    def batch(*steps):
        return next(iter(DataLoader(ds, len(paths), transform=steps, device=device)))[0]

    for found, original in zip(batch(T.Resize(24), T.CenterCrop(20)), originals, strict=True):
        assert distance(found, F.center_crop(F.resize(original, [24]), [20])) < 1
    flipped = batch(T.RandomHorizontalFlip(1), T.Resize((9, 14), "bicubic"))
    for found, original in zip(flipped, originals, strict=True):
        expected = F.resize(original.flip(-1), [9, 14], v2.InterpolationMode.BICUBIC)
        assert distance(found, expected) < 1
    crops = batch(T.RandomResizedCrop(16), T.TrivialAugmentWide(), T.RandomErasing())
    assert crops.shape == (len(paths), 3, 16, 16)


def test_pictures_that_happen_to_end_at_one_size_stay_a_list(tmp_path):
    for side in (20, 40):
        save(scene(side, 2 * side), tmp_path / "in" / str(side) / "a.png")
    steps = [v2.Resize(10), v2.RandomVerticalFlip()]
    ((images, _),) = DataLoader(shardload.convert(tmp_path / "in"), 2, transform=steps)
    assert isinstance(images, list) and [image.shape for image in images] == [(3, 10, 20)] * 2


@pytest.mark.gpu
def test_100_000_crops_are_right_while_training_runs(tmp_path):
    for n in range(50):
        save(scene(200 + 3 * n, 330 - n, n), tmp_path / "in" / f"{n:02}" / "a.jpg", subsampling=0)
    ds, steps = shardload.convert(tmp_path / "in"), [T.Resize(128), T.CenterCrop(112)]
    ((expected, _),) = DataLoader(ds, 50, transform=steps, device="cuda")
    ((by_pillow, _),) = DataLoader(ds, 50, transform=steps, device="cpu")
    assert distance(expected, by_pillow) < 1
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 64, 7), torch.nn.Conv2d(64, 64, 3)).cuda()
    optimizer, seen = torch.optim.SGD(model.parameters(), 1e-9), 0
    faults = torch.zeros((), dtype=torch.int64, device="cuda")
    many = ds.subset(np.arange(100_000) % 50)
    for images, labels in DataLoader(many, 250, shuffle=True, transform=steps, device="cuda"):
        sentinels = [torch.full((3, 260, 300), 7, dtype=torch.uint8, device="cuda") for _ in "abc"]
        model(images / 255).square().mean().backward()
        optimizer.step()
        faults += (images != expected[labels]).sum() + sum((s != 7).sum() for s in sentinels)
        seen += len(labels)
    assert (seen, faults.item()) == (100_000, 0)


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_the_imagenet_example_trains(tmp_path, device):
    for n in range(8):
        for split in ("train", "val"):
            save(scene(40 + n, 50, n), tmp_path / "in" / split / str(n % 2) / f"{n}.jpg")
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    arguments = tmp_path / "in", "--epochs", 1, "--batch-size", 4, "--size", 32, "--rate", 0.001
    done = python(ROOT / "examples" / "imagenet.py", *arguments, env=os.environ | hidden)
    assert f"epoch 0 on {device}" in done.stdout and "nan" not in done.stdout
    assert "ShardloadWarning" not in done.stderr


def test_scaling_while_decoding_changes_no_batch(tmp_path):
    for n in range(40):
        save(scene(30 + n % 7, 50 - n % 5), tmp_path / "in" / f"class{n % 3}" / f"{n}.jpg")
    ds = shardload.convert(tmp_path / "in")

    def batches(size):
        steps = [T.RandomResizedCrop(16), T.RandomHorizontalFlip(), T.Normalize(0.5, 0.25)]
        found = DataLoader(ds, size, shuffle=True, seed=0, transform=steps, device="cpu")
        return [*map(torch.cat, zip(*found, strict=True))]

    assert all(map(torch.equal, batches(40), batches(1)))


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize("size", [(24, 31), (90, 120)])
def test_the_cpus_quick_way_gives_the_pixels_of_pillow_and_torchvision(tmp_path, mode, size):
    kinds = KINDS | {f"{n}.jpg": (scene(91, 123), {"subsampling": n}) for n in (1, 2)}
    paths = [save(x, tmp_path / "in" / name, **how) for name, (x, how) in sorted(kinds.items())]
    # Fill bytes before a marker are allowed, and would be taken for a segment's length.
    paths[0].write_bytes(paths[0].read_bytes().replace(b"\xff\xdb", b"\xff\xff\xdb", 1))
    ds, originals = shardload.convert(tmp_path / "in"), [chw(Image.open(p)) for p in paths]
    for step in (None, T.Resize(size, v2.InterpolationMode(mode))):
        (found,) = next(iter(DataLoader(ds.select("image"), 99, transform=step, device="cpu")))
        for image, original in zip(found, originals, strict=True):
            expected = F.resize(original, size, v2.InterpolationMode(mode)) if step else original
            # torchvision scales in floats on some processors, and so rounds otherwise.
            assert image.is_contiguous() and (image.int() - expected).abs().max() <= bool(step)


@pytest.mark.parametrize(
    ("mode", "how"),
    [
        *(("RGB", {"subsampling": n}) for n in range(3)),
        ("L", {}),
        ("RGB", {"keep_rgb": True}),
        ("RGB", {"progressive": True}),
        ("RGB", {"restart_marker_rows": 1}),
        ("RGB", {"restart_marker_blocks": 2, "optimize": True}),
    ],
    ids=str,
)
def test_the_top_of_a_jpeg_decodes_to_the_same_pixels(tmp_path, capfd, mode, how):
    noise = np.random.default_rng(0).integers(0, 256, (75, 37, 3), np.uint8)
    path = save(Image.fromarray(noise).convert(mode), tmp_path / "a.jpg", **how)
    file, whole = np.fromfile(path, np.uint8), np.array(Image.open(path).convert("RGB"))
    start = np.array([file.ctypes.data])
    (frame,) = frames_of(Spans(start, np.array([len(file)]), start, file))[:, 3]
    for rows in range(1, 76):
        top = pictures.decode_top(file.data, frame, rows)
        assert top.shape[2] == 4 and np.array_equal(top[:rows, :, :3], whole[:rows])
    decoded = pictures.decode_top(file.data, frame, 30)
    assert len(decoded) == (75 if "progressive" in how else 32)
    assert file.tobytes() == path.read_bytes() and not capfd.readouterr().err


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_any_window_is_scaled_as_torch_scales_it(mode):
    random, room = np.random.default_rng(0), np.empty(4 * 12 * 15, np.uint8)
    scaler = _Scaler(room, mode)
    for _ in range(1500):
        channels, (top, left), sides = (
            random.choice([3, 4]),
            *random.integers(1, 6, (2, 2)).tolist(),
        )
        room[:] = random.integers(0, 256, len(room))
        photo = (
            room.reshape(12, 15, 4) if channels == 4 else room.reshape(12, 15, 4)[..., :3].copy()
        )
        window = photo[top : top + sides[0], left : left + sides[1]]
        size = tuple(random.integers(1, 6, 2).tolist())
        planes = torch.tensor(window[..., :3]).permute(2, 0, 1).contiguous()[:, None]
        right = torch.nn.functional.interpolate(planes, size, mode=mode, antialias=True)
        assert np.array_equal(scaler.planes(window, [top, left], size), right[:, 0])


@pytest.mark.parametrize(
    "step", [T.RandomResizedCrop((9, 1)), T.RandomResizedCrop(32), T.Resize(20)]
)
def test_a_jpeg_is_scaled_like_a_png_of_its_pixels(tmp_path, step):
    random = np.random.default_rng(0)
    for n in range(40):
        noise = random.integers(0, 256, (16 + 5 * n, 150 - 3 * n, 3), np.uint8)
        path = save(Image.fromarray(noise), tmp_path / "jpegs" / f"{n:02}.jpg", subsampling=n % 3)
        save(Image.open(path), tmp_path / "pngs" / f"{n:02}.png")
    options = {"transform": step, "device": "cpu", "seed": 0}
    jpegs, pngs = (
        next(iter(DataLoader(shardload.convert(tmp_path / name), 40, **options)))[0]
        for name in ("jpegs", "pngs")
    )
    assert type(jpegs) is type(pngs)
    assert all((a.int() - b).abs().max() <= 1 for a, b in zip(jpegs, pngs, strict=True))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("size", [(8, 9), 8])
def test_joined_sets_are_scaled_as_each_is_alone(tmp_path, device, size):
    sizes = [(20, 30)] * 3, [(31, 17), (9, 40)], [(10, 15)] * 2
    parts = [
        shardload.convert(
            [
                (save(scene(*each, n), tmp_path / f"{number}-{n}.jpg"), n)
                for n, each in enumerate(own)
            ],
            tmp_path / str(number),
        )
        for number, own in enumerate(sizes)
    ]

    def scaled(ds):
        return next(iter(DataLoader(ds, 9, transform=T.Resize(size), device=device)))[0]

    expected, order = [image for part in parts for image in scaled(part)], [5, 0, 3, 6, 1, 4]
    for some in (order, [0, 1]):
        found = scaled((parts[0] + parts[1] + parts[2]).subset(some))
        assert isinstance(found, list) == (size == 8)
        assert all(one.equal(expected[n]) for one, n in zip(found, some, strict=True))


def test_a_joined_sets_second_photo_is_decoded_though_only_the_first_is_scaled(tmp_path):
    paths = [save(scene(20 + n, 30), tmp_path / f"{n}.jpg") for n in range(3)]
    captioned = shardload.convert([(path, "text") for path in paths], tmp_path / "a")
    pairs = shardload.convert([(path, path) for path in paths], tmp_path / "b")
    ((first, second),) = DataLoader(captioned + pairs, 6, transform=T.Resize((8, 8)), device="cpu")
    assert first.shape == (6, 3, 8, 8) and second[5].equal(chw(Image.open(paths[2])))
