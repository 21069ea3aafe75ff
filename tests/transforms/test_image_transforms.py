import warnings
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image
from support import DEVICES
from support.pictures import (
    assert_same,
    coco_document,
    coco_root,
    distance,
    save,
    scene,
    write_json,
)
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.datasets import ImageFolder
from torchvision.models import ResNet18_Weights
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as F

import shardload
from shardload import DataLoader, RankBatchSampler, ShardloadWarning, UsageError
from shardload import transforms as T
from shardload._views.detection import target_part
from shardload._views.parts import Part
from shardload.transforms._base import Columns, Draws
from shardload.transforms._flips import mirror_partners as _partners
from shardload.transforms._pipeline import Pipeline

MEAN, STD = (0.5, 0.4, 0.3), (0.2, 0.25, 0.3)
PAIR = Part("image"), target_part()
DRAWS = Draws(7, np.arange(8))
AUGMENT = [T.RandomCrop(24, padding=4), T.RandomHorizontalFlip(), T.Normalize(MEAN, STD)]


def noise(*shape):
    return torch.from_numpy(np.random.default_rng(0).integers(0, 256, shape, np.uint8))


@pytest.fixture(params=["small", "large", "float", "ragged"])
def images(request):
    if request.param == "ragged":
        return [noise(3, 21 + 5 * i, 52 - 3 * i) for i in range(8)]
    batch = noise(8, 3, 70, 91) if request.param == "large" else noise(8, 3, 27, 34)
    return batch / 255 if request.param == "float" else batch


def check(transform, images, device, expected, levels=0):
    """`expected` gets each picture and its window, which is what torchvision would have drawn."""
    sizes = np.array([image.shape[1:] for image in images])
    windows = transform.windows(sizes, DRAWS).tolist() if hasattr(transform, "windows") else sizes
    copies = [image.to(device, copy=True) for image in images]
    found = transform.on_batch(copies if isinstance(images, list) else torch.stack(copies), DRAWS)
    for result, image, window in zip(found, images, windows, strict=True):
        assert result.device.type == device and result.is_contiguous()
        reference = expected(image, window)
        tolerance = 1e-5 if reference.is_floating_point() else levels
        torch.testing.assert_close(result.cpu(), reference, rtol=0, atol=tolerance)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("mode", ["constant", "reflect", "edge"])
def test_random_crop(mode, images, device):
    def expected(image, window):
        padded = F.pad(image, [1, 2, 3, 4], 1 if mode == "constant" else None, mode)
        assert 0 <= window[0] + 2 <= padded.shape[1] - 22
        return F.crop(padded, window[0] + 2, window[1] + 1, 22, 30)

    check(T.RandomCrop((22, 30), (1, 2, 3, 4), fill=1, padding_mode=mode), images, device, expected)


@pytest.mark.parametrize("device", DEVICES)
def test_center_crop_flip_and_values(images, device):
    for size in (16, (17, 20), (40, 101)):
        check(T.CenterCrop(size), images, device, lambda x, _, s=size: v1.CenterCrop(s)(x))
    chosen = iter(DRAWS.uniform() < 0.5)
    flipped = lambda x, _: F.hflip(x) if next(chosen) else x  # noqa: E731
    check(T.RandomHorizontalFlip(), images, device, flipped)
    scaled = lambda x, _: F.to_dtype(x, scale=True)  # noqa: E731
    check(T.ToFloat(), images, device, scaled)
    check(T.Normalize(MEAN, STD), images, device, lambda *x: F.normalize(scaled(*x), MEAN, STD))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_resizes(mode, images, device):
    style = {"interpolation": v1.InterpolationMode(mode)}
    if mode == "bicubic":  # on noise, uint8 and float kernels clip the overshoot differently
        images = [F.to_dtype(image, scale=True) for image in images]
    for size, limit in ((13, None), ((40, 19), None), (40, 45)):
        reference = v2.Resize(size, max_size=limit, **style)
        resize = T.Resize(size, max_size=limit, **style)
        check(resize, images, device, lambda x, _, r=reference: r(x), levels=1)
    for size in ([12, 10], [48, 48]):
        crop = T.RandomResizedCrop(size, **style)
        check(crop, images, device, lambda x, w, s=size: F.resized_crop(x, *w, s, **style), 1)


@pytest.mark.parametrize("shape", [(30, 40), (8, 200)])
def test_windows_are_distributed_as_torchvisions(shape):
    torch.manual_seed(0)
    image, count = torch.empty(3, *shape), 3000
    sizes, draws = np.tile(shape, (count, 1)), Draws(1, np.arange(count))
    crop = T.RandomResizedCrop(8)
    theirs = [v1.RandomResizedCrop.get_params(image, crop.scale, crop.ratio) for _ in sizes]
    for column in zip(crop.windows(sizes, draws).T, np.array(theirs).T, strict=True):
        ours, expected = (np.searchsorted(np.sort(c), np.arange(200)) / count for c in column)
        assert np.abs(ours - expected).max() < 0.05


def test_every_crop_is_drawn_and_small_pictures_are_padded_or_refused():
    image = noise(3, 4, 6)
    arguments = {"size": (7, 5), "padding": (1, 0), "pad_if_needed": True}
    theirs = v1.RandomCrop(**arguments)
    ours = T.RandomCrop(**arguments)(image.expand(400, -1, -1, -1))
    assert ours.unique(dim=0).equal(torch.stack([theirs(image) for _ in ours]).unique(dim=0))
    with pytest.raises(UsageError, match=r"larger than a picture of size \[4, 6\]"):
        T.RandomCrop(5)(image)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (
            lambda: T.Normalize([125] * 3, [60] * 3)(noise(3, 4, 4)),
            "Divide the mean and std by 255",
        ),
        (lambda: T.Normalize(MEAN, STD)(noise(1, 4, 4)), "for 3 channels"),
        (lambda: T.Normalize(MEAN, 0), "non-zero std"),
        (lambda: T.CenterCrop(2)(noise(32, 32, 3)), "channels first"),
        (lambda: T.RandomCrop((1, 2, 3)), "size is"),
        (lambda: T.Resize(8, "lanczos"), "interpolation is"),
        (lambda: Pipeline([v1.RandomPerspective()], PAIR), "from under its boxes"),
        (lambda: Pipeline(lambda image: image, PAIR), r"takes \(image, target\)"),
        (lambda: T.ToFloat()(noise(3, 4, 4).long()), "cannot tell what white is"),
    ],
)
def test_mistakes_are_refused(attempt, message):
    with pytest.raises(UsageError, match=message):
        attempt()


def test_a_mean_in_bytes_after_scaling_warns():
    with pytest.warns(ShardloadWarning, match="by 255"):
        Pipeline([v1.ToTensor(), v1.Normalize([125], [60])])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Each of two pictures, twelve times."""
    root = tmp_path_factory.mktemp("transforms") / "in"
    for number in range(24):
        save(scene(24, 28, number // 12), root / str(number // 12) / f"{number:02}.png")
    return root


def whole(ds, transform, size=24, **options):
    loader = DataLoader(ds, size, transform=transform, seed=3, **options)
    return torch.cat([images.cpu() for images, _ in loader])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("crop", [AUGMENT, [T.RandomResizedCrop(16), T.ToFloat()]])
def test_draws_depend_on_seed_epoch_and_position_alone(crop, folder, device):
    ds = shardload.convert(folder)
    expected = whole(ds, crop, device="cpu")
    assert len(expected[:12].unique(dim=0)) > 8
    for size, threads, cache in ((5, 1, "none"), (3, 4, "auto")):
        found = whole(ds, crop, size, num_workers=threads, cache=cache, device=device)
        torch.testing.assert_close(found, expected, rtol=0, atol=1.01 / 255)
    for rank in range(3):
        sampler = RankBatchSampler(ds, 4, seed=3, rank=rank, world_size=3)
        loader = DataLoader(ds, batch_sampler=sampler, transform=crop, device=device)
        rows = [row for batch in sampler for row in batch]
        for _ in range(3):  # the later passes come from the cache
            loader.set_epoch(0)
            found = torch.cat([images.cpu() for images, _ in loader])
            torch.testing.assert_close(found, expected[rows], rtol=0, atol=1.01 / 255)
        assert distance(torch.cat([images for images, _ in loader]), found) > 0.01


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("tv", [v1, v2])
def test_torchvisions_transforms_are_translated(tv, folder, device):
    ds = shardload.convert(folder)
    to_float = [v1.ToTensor()] if tv is v1 else [v2.ToImage(), v2.ToDtype(torch.float32, True)]
    fixed = tv.Compose([tv.Resize(20), tv.CenterCrop(18), *to_float, tv.Normalize(MEAN, STD)])
    assert not Pipeline(fixed).has_rest
    expected = torch.stack([fixed(Image.open(path)) for path in sorted(folder.glob("*/*"))])
    torch.testing.assert_close(whole(ds, fixed, device=device), expected, rtol=0, atol=1.01 / 51)

    def steps(module):
        crop = module.RandomCrop(24, (1, 2, 3, 4), padding_mode="reflect")
        return [crop, module.RandomHorizontalFlip(0.3), module.RandomResizedCrop(9, (0.5, 0.9))]

    assert whole(ds, tv.Compose(steps(tv)), device=device).equal(whole(ds, steps(T), device=device))


def test_a_pretrained_models_preset_is_translated(folder):
    preset = ResNet18_Weights.DEFAULT.transforms(crop_size=16, resize_size=20)
    assert not Pipeline(preset).has_rest
    expected = torch.stack([preset(Image.open(path)) for path in sorted(folder.glob("*/*"))])
    torch.testing.assert_close(
        whole(shardload.convert(folder), preset), expected, rtol=0, atol=0.02
    )


class TwoViews:
    def __init__(self):
        self.base = v1.Compose([v1.Grayscale(), v1.ToTensor()])

    def __call__(self, image):
        return self.base(image), self.base(image.rotate(90))


@pytest.mark.filterwarnings("ignore::shardload.ShardloadWarning")
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "steps",
    [
        [v1.CenterCrop(20), lambda image: image.rotate(30), v1.ToTensor(), v1.Normalize(MEAN, STD)],
        [np.array, v1.ToTensor()],
        [v1.Resize(9, v1.InterpolationMode.NEAREST), v1.PILToTensor()],
        [v1.ToTensor(), lambda x: x * 2, T.Normalize(MEAN, STD), v1.Lambda(torch.flatten)],
        [v1.ToTensor(), v1.ToPILImage(), v1.RandomEqualize(1), v1.ToTensor()],
        [T.PerSample(TwoViews())],
    ],
)
def test_other_steps_mean_what_they_do_under_torchs_loader(steps, folder, device):
    expected = torch.utils.data.DataLoader(ImageFolder(folder, v1.Compose(steps)), 24)
    found = DataLoader(shardload.convert(folder), 24, transform=steps, device=device)
    images, labels = next(iter(found))
    assert images[0].device.type == device
    torch.testing.assert_close([images, labels], next(iter(expected)), check_device=False)


def test_a_slow_step_of_torchvisions_warns():
    with pytest.warns(ShardloadWarning, match="RandomInvert has no batched form"):
        Pipeline(v1.Compose([v1.RandomInvert(), v1.ToTensor()]))
    with warnings.catch_warnings(action="error"):
        Pipeline([v1.ToTensor(), abs])


@pytest.fixture(scope="module")
def coco(tmp_path_factory):
    return shardload.convert(coco_root(tmp_path_factory.mktemp("pairs") / "coco", images=8))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "transform",
    [T.Resize(61), T.CenterCrop((30, 120)), T.RandomCrop(30, 3), T.RandomResizedCrop((40, 50))],
)
def test_targets_follow_their_picture(transform, coco, device):
    images, targets = next(iter(DataLoader(coco, 8, device=device)))
    sizes = np.array([image.shape[1:] for image in images])
    windows, dropped = transform.windows(sizes, DRAWS).tolist(), 0
    transform.on_columns(columns := Columns(PAIR, [images, targets]), DRAWS)
    images = columns.values[0]
    for image, target, window, (source, before) in zip(images, targets, windows, coco, strict=True):
        size, canvas = list(image.shape[1:]), source.shape[1:]
        boxes = tv_tensors.BoundingBoxes(before["boxes"], format="XYXY", canvas_size=canvas)
        boxes = F.resized_crop(boxes, *window, size).data
        kept = (boxes[:, 2:] > boxes[:, :2]).all(dim=1)
        dropped += int((~kept).sum())
        torch.testing.assert_close(target["boxes"].cpu(), boxes[kept])
        assert_same(target["labels"], before["labels"][kept])
        assert target["masks"].shape == (kept.sum(), *size)
        assert len(target["area"]) == len(target["iscrowd"]) == kept.sum()
        if kept.any():
            masks = F.resized_crop(tv_tensors.Mask(before["masks"][kept]), *window, size)
            assert_same(target["masks"], masks.data)
            points = before["keypoints"][kept]
            corner, sides = torch.tensor(window).view(2, 2).flip(1)
            places = (points[..., :2] - corner) * (torch.tensor(size[::-1]) / sides)
            inside = ((places >= 0) & (places <= torch.tensor(size[::-1]))).all(-1, keepdim=True)
            expected = torch.cat([places, points[..., 2:]], -1) * inside * (points[..., 2:] > 0)
            torch.testing.assert_close(target["keypoints"].cpu(), expected)
    assert bool(dropped) == (not isinstance(transform, T.Resize))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("module", [T, v1, v2])
def test_a_flip_mirrors_targets_and_swaps_keypoints(module, coco, device):
    loader = DataLoader(coco, 8, transform=module.RandomHorizontalFlip(1), device=device)
    for image, target, (source, before) in zip(*next(iter(loader)), coco, strict=True):
        width = source.shape[2]
        assert distance(image, source.flip(-1)) < 0.5
        assert_same(target["masks"], before["masks"].flip(-1))
        assert_same(target["boxes"][:, [2, 0]], width - before["boxes"][:, [0, 2]])
        assert_same(target["boxes"][:, [1, 3]], before["boxes"][:, [1, 3]])
        assert_same(target["keypoints"][:, [0, 2], 0], width - before["keypoints"][:, :2, 0])
        assert not target["keypoints"][:, 1].any()


def test_a_flip_refuses_a_join_whose_parts_pair_keypoints_differently(coco, tmp_path):
    document = coco_document(tmp_path / "photos")
    for category in document["categories"]:
        category["keypoints"] = ["left_ear", "right_ear", "nose"]
    path = write_json(tmp_path / "other.json", document)
    other = shardload.convert(path, tmp_path / "other", images=tmp_path / "photos")
    flipped = partial(DataLoader, batch_size=12, transform=T.RandomHorizontalFlip(1), device="cpu")
    assert len(next(iter(flipped(other + other)))[0]) == 12
    with pytest.raises(UsageError, match="pair them differently"):
        list(flipped(coco + other))


def test_keypoints_are_paired_by_name():
    names = [
        "LEye",
        "tail",
        "REye",
        "paw_l",
        "paw_r",
        "rightEar",
        "leftEar",
        "Left hip",
        "Right hip",
    ]
    assert _partners([names], 10) == [2, 1, 0, 4, 3, 6, 5, 8, 7, 9]
    with pytest.warns(ShardloadWarning, match="swaps none"):
        assert _partners([["a", "b"]], 2) == [0, 1]
    with pytest.raises(UsageError, match="pair them differently"):
        _partners([["left", "right"], ["a", "b"]], 2)


@pytest.mark.filterwarnings("ignore::shardload.ShardloadWarning")
@pytest.mark.parametrize("device", DEVICES)
def test_other_steps_on_pairs(coco, device):
    def mark(image, target):
        return image, {**target, "marked": True}

    upend = v2.RandomChoice([v2.RandomVerticalFlip(1)])
    steps = [upend, v2.SanitizeBoundingBoxes(12), v1.RandomInvert(1), mark]
    ds = coco.select("image", "boxes", "labels", "masks", "area")
    images, targets = next(iter(DataLoader(ds, 8, transform=steps, device=device)))
    for image, target, (source, before) in zip(images, targets, ds, strict=True):
        kept = (before["boxes"][:, 2:] - before["boxes"][:, :2] >= 12).all(dim=1)
        assert distance(image, 255 - source.flip(1)) < 0.5 and target["marked"]
        assert target["masks"].device.type == device
        assert_same(target["masks"], before["masks"][kept].flip(1))
        assert_same(
            [target["labels"], target["area"]], [before["labels"][kept], before["area"][kept]]
        )
    with pytest.raises(UsageError, match="not COCO's keypoints"):
        next(iter(DataLoader(coco, 8, transform=steps, device=device)))


def test_bytes_are_scaled_to_one_pixel():
    image = torch.tensor([10, 20, 30], dtype=torch.uint8).view(3, 1, 1)
    assert T.Resize((1, 1))(image.repeat(1, 5, 7)).equal(image)
