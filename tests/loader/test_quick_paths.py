"""OpenMP, pinned stages, transforms while reading and reused memory, against plain indexing."""

import sys
import time

import numpy as np
import psutil
import pytest
import torch
from support import DEVICES
from support.numbered import numbered
from torch.utils.data import Subset, TensorDataset
from torchvision import transforms as tv
from torchvision.transforms import functional as F

import shardload
from shardload import DataLoader, UsageError
from shardload import transforms as T
from shardload._base.memory import for_batches, give_back
from shardload._device import transfer
from shardload._device import transfer as tiles
from shardload._loader.fetch import budget
from shardload._store import reader
from shardload._store.fields import TYPES

MEAN, STD = [0.4, 0.5, 0.6], [0.2, 0.3, 0.1]
GPU = 80 << 30


@pytest.fixture(params=["one core", "OpenMP", "few maps at a time"])
def small_pieces(request, monkeypatch):
    monkeypatch.setattr(tiles, "_TILE_VALUES", 10_000)
    monkeypatch.setattr(transfer, "STAGE_BYTES", 100_000)
    monkeypatch.setattr(budget, "usable_cores", lambda: 8 if request.param == "OpenMP" else 1)
    if request.param == "few maps at a time":
        monkeypatch.setattr(reader, "MAX_MAPS", 3)


def whole_pass(dataset, device, transform=None, threads=True):
    options = {"transform": transform, "device": device, "cache": "none", "read": "staged"}
    options["num_workers"] = budget.usable_cores() * threads
    return [torch.cat(c).cpu() for c in zip(*DataLoader(dataset, 37, True, **options), strict=True)]


@pytest.mark.parametrize(
    ("cores", "ranks", "workers", "gpu", "work", "threads", "each"),
    [
        (2, 1, 0, 0, "dense", 2, 1),
        (2, 1, 0, GPU, "dense", 2, 1),
        (4, 1, 0, GPU, "dense", 3, 1),
        (2, 8, 0, GPU, "dense", 1, 1),
        (2, 8, 16, GPU, "dense", 2, 1),
        (3, 1, 0, 0, "dense", 3, 1),
        (6, 1, 0, GPU, "dense", 3, 2),
        (16, 1, 0, 0, "dense", 2, 8),
        (16, 1, 0, GPU, "dense", 4, 4),
        (16, 1, 1, GPU, "dense", 1, 1),
        (64, 8, 0, GPU, "dense", 4, 2),
        (256, 1, 0, GPU, "dense", 4, 4),
        (2, 1, 0, GPU, "photos", 2, 1),
        (64, 1, 0, 0, "photos", 16, 1),
        (64, 1, 20, 0, "photos", 20, 1),
        (64, 1, 0, 0, "ragged", 12, 1),
        (64, 1, 0, GPU, "jpegs", 2, 8),
    ],
)
def test_a_rank_takes_its_share_of_the_cores(
    monkeypatch, cores, ranks, workers, gpu, work, threads, each
):
    monkeypatch.setattr(budget, "usable_cores", lambda: cores)
    monkeypatch.setattr(budget, "local_ranks", lambda: ranks)
    found = budget.budget_for(workers, gpu, work)
    assert (found.threads, found.cores_each) == (threads, each)


def test_openmp_threads_work_during_a_pass_and_end_with_it(tmp_path, monkeypatch):
    monkeypatch.setattr(budget, "usable_cores", lambda: 8)
    ds, _ = numbered(tmp_path, 3000, 500, "1MB")
    threads, setting = psutil.Process().num_threads, torch.get_num_threads()
    before, passing = threads(), iter(DataLoader(ds, 500, True, num_workers=8, device="cpu"))
    next(passing)
    assert threads() >= before + 4
    passing.close()
    deadline = time.monotonic() + 30  # OpenMP's threads leave just after the one that they serve
    while threads() > before and time.monotonic() < deadline:
        time.sleep(0.01)
    assert threads() <= before and torch.get_num_threads() == setting


@pytest.mark.parametrize("device", DEVICES)
def test_every_type_arrives_bit_for_bit(tmp_path, device, small_pieces):
    random, fields = np.random.default_rng(0), {}
    for name in TYPES[:-1]:
        noise = random.integers(0, 2 if name == "bool" else 256, (900, 3, 64), np.uint8)
        fields[name] = torch.from_numpy(noise).view(getattr(torch, name))
    fields |= {"wide": torch.rand(900, 700), "row": torch.arange(900)}
    dates = {"date": np.arange(900).astype("datetime64[us]")}
    shards = shardload.convert(fields | dates, tmp_path / "ds", shard_size="500kB")
    tensors = TensorDataset(*fields.values(), torch.arange(900))
    for dataset in (shards.select(*fields, "date"), tensors):
        columns = whole_pass(dataset, device)
        rows = columns[-1]
        assert sorted(rows.tolist()) == list(range(900))
        for column, source in zip(columns, tensors.tensors, strict=True):
            assert (column.dtype, column.shape) == (source.dtype, source.shape)
            assert torch.equal(
                column.view(900, -1).view(torch.uint8), source.view(900, -1).view(torch.uint8)[rows]
            )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int16])
def test_each_row_is_standardised_once(tmp_path, device, dtype, small_pieces):
    x = (torch.rand(1500, 20, 30, generator=torch.Generator().manual_seed(0)) * 100).to(dtype)
    if dtype.is_floating_point:
        x[::7, 3] = torch.nan
    ds = shardload.convert({"x": x, "y": torch.arange(1500)}, tmp_path / "ds", shard_size="300kB")
    scale = T.Standardize(ds)
    once = ((x - scale.center) / scale.scale).nan_to_num()
    for dataset in (ds, Subset(ds, range(1, 1500, 3)), ds + ds):
        found, rows = whole_pass(dataset, device, scale)
        assert len(rows) == len(dataset) and torch.equal(found, once[rows])
    found, rows = whole_pass(ds, device, [scale, scale])
    torch.testing.assert_close(found, ((once - scale.center) / scale.scale)[rows])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("size", [(32, 32), (70, 90)])
def test_each_picture_is_normalised_once(tmp_path, device, size, small_pieces):
    x = torch.from_numpy(np.random.default_rng(0).integers(0, 256, (300, 3, *size), np.uint8))
    once, fields = F.normalize(x / 255, MEAN, STD), {"y": torch.arange(300)}
    as_bytes = shardload.convert({"x": x} | fields, tmp_path / "bytes", shard_size="200kB")
    as_floats = shardload.convert({"x": x / 255} | fields, tmp_path / "floats")
    for dataset, transform, expected in (
        (as_bytes, T.Normalize(MEAN, STD), once),
        (as_bytes, tv.Compose([tv.ToTensor(), tv.Normalize(MEAN, STD)]), once),
        (as_bytes, [T.Normalize(MEAN, STD), T.RandomHorizontalFlip(1)], once.flip(-1)),
        (as_bytes, [T.Normalize(MEAN, STD), T.Normalize(1, 2)], (once - 1) / 2),
        (as_floats, [T.ToFloat(), T.Normalize(MEAN, STD)], once),
    ):
        found, rows = whole_pass(dataset, device, transform)
        torch.testing.assert_close(found, expected[rows])


@pytest.mark.parametrize("device", DEVICES)
def test_gradients_flow_through_standardize_in_the_loader(tmp_path, device):
    ds, x = numbered(tmp_path, 100)
    scale = T.Standardize(ds)
    whole_pass(TensorDataset(x.requires_grad_()), device, scale, False)[0].sum().backward()
    torch.testing.assert_close(x.grad, (1 / scale.scale).expand_as(x))


def test_pictures_with_the_channels_last_are_not_normalised(tmp_path):
    ds = shardload.convert({"x": np.zeros((4, 8, 8, 3), np.uint8)}, tmp_path / "ds")
    with pytest.raises(UsageError, match="channels first"):
        whole_pass(ds, "cpu", T.Normalize(0.5, 0.5))


@pytest.mark.parametrize(
    "keep",
    [
        lambda array: array[5:9].T,
        lambda array: memoryview(array[5]),
        lambda array: torch.from_numpy(array)[5].detach(),
        lambda array: torch.from_numpy(array).untyped_storage(),
        lambda array: np.from_dlpack(torch.from_numpy(array)),
    ],
)
def test_memory_is_used_again_only_when_nothing_refers_to_it(keep):
    def addresses(count):
        return [a.ctypes.data for a in [for_batches(*form) for _ in range(count)]]

    give_back()
    form = (1000, 2000), np.dtype(np.float32)
    array = for_batches(*form)
    address, kept = array.ctypes.data, keep(array)
    array[:] = 7
    del array
    assert address not in addresses(3)
    del kept
    assert address % 64 == 0 and (for_batches(*form) == 7).all()


def test_dropping_a_batch_runs_no_python_code_that_could_swallow_a_ctrl_c():
    array, events = for_batches((1 << 23,), np.dtype(np.uint8)), []
    sys.setprofile(lambda frame, event, argument: events.append(event))
    del array
    sys.setprofile(None)
    assert "call" not in events


def test_a_small_array_does_not_hold_a_large_block():
    give_back()
    large = for_batches((1 << 24,), np.dtype(np.uint8)).ctypes.data
    assert for_batches((1 << 23,), np.dtype(np.uint8)).ctypes.data != large
    assert for_batches((15 << 20,), np.dtype(np.uint8)).ctypes.data == large


def test_large_batches_that_are_kept_outlast_later_epochs(tmp_path):
    ds, x = numbered(tmp_path, 8000, 1500, "8MB")
    loader = DataLoader(ds, 1000, True, device="cpu", seed=0)
    kept = [(a[3:].numpy(), b[3:]) for _ in range(6) for a, b in loader if b[0] % 4 == 0]
    assert kept and all(np.array_equal(found, x[rows]) for found, rows in kept)
