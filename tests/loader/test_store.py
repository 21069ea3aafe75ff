import json
import os
from itertools import islice

import numpy as np
import pytest
import torch
from support import DEVICES, ROOT, python, strays
from support.numbered import flat, numbered
from support.pictures import scene

import shardload
from shardload import DataLoader, StorageError, UsageError
from shardload import transforms as T


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    _, x = numbered(folder := tmp_path_factory.mktemp("storing"), 50)
    env = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    python(ROOT / "tests/support/jobs/storing.py", folder, env=env)
    return folder, x


@pytest.mark.slow
def test_three_ranks_with_uneven_shares_store_each_row_in_its_place(job):
    folder, x = job
    ranks = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(3)]
    assert [(len(rank["seen"]), rank["rows"]) for rank in ranks] == [(17, 50), (17, 50), (16, 50)]
    assert sorted(flat(rank["seen"] for rank in ranks)) == list(range(50))
    for name in ("three", "with repeats"):
        stored = shardload.open(folder / name)[:]
        assert stored["sum"].equal(x.sum(1).bfloat16()) and stored["name"] == [*map(str, range(50))]
        for n, latent in enumerate(stored["latents"]):
            assert latent.equal(torch.full((2, 1 + n % 3, 1 + n % 4), n / 2))
    for rank in ranks:
        assert "division by zero" in rank["function"] and "50.shards itself" in rank["output"]
    assert "on rank 1" in ranks[0]["function"] and not (folder / "failed").exists()


@pytest.mark.slow
def test_memory_stays_flat_and_a_kill_leaves_the_old_data_set_or_none(job):
    folder, _ = job
    small, large = (int((folder / f"{rows}.kB").read_text()) for rows in (200, 2000))
    assert large - small < 60_000  # buffers fill up by 30,000, and the outputs take 180,000 more
    assert shardload.open(folder / "wide 200")[:][0][:, -1].tolist() == list(range(200))
    assert not (folder / "killed_in_the_pass").exists()
    with pytest.raises(StorageError):
        shardload.open(out := folder / "killed_while_writing")
    DataLoader(shardload.open(folder / "50.shards"), 9).store(lambda batch: batch[1], out)
    assert shardload.open(out)[:][0].tolist() == list(range(50)) and not strays(out)


@pytest.mark.parametrize("device", DEVICES)
def test_a_loader_in_mid_epoch_stores_every_sample_and_goes_on(tmp_path, device):
    ds, x = numbered(tmp_path, 50)
    loader = DataLoader(ds, 8, True, drop_last=True, transform=torch.neg, device=device)
    list(islice(loader, 3))
    loader.load_state_dict(state := loader.state_dict())
    for factor in (2, 3):
        teacher = loader.store(lambda batch, by=factor: batch[0] * by, tmp_path / "out")
        assert ds.with_fields(teacher=teacher)[:][2].equal(-factor * x)
    assert loader.state_dict() == state and len(list(loader)) == 3


@pytest.mark.parametrize("device", DEVICES)
def test_shapes_may_begin_to_differ_late_and_in_any_dimension(tmp_path, device):
    def shapes(n):
        odd = n == 19
        return {"same": (2, 3), "rows": (2 + odd, 3), "any": (2, 3 + odd), "none": (2, 3 * (n > 9))}

    def value(n, name):
        return torch.arange(np.prod(shapes(n)[name])).view(shapes(n)[name]).half() + n

    def function(batch):
        return {name: [value(n, name) for n in batch[1].tolist()] for name in shapes(0)}

    stored = DataLoader(numbered(tmp_path, 20)[0], 4).store(function, tmp_path / "out")
    copy = shardload.convert(stored, tmp_path / "copy")
    for data in (stored, copy):
        (batch,) = DataLoader(data, 20, device=device)
        assert [isinstance(x, list) for x in batch.values()] == [False, True, True, True]
        for name, values in batch.items():
            assert {x.device.type for x in values} == {device}
            assert all(x.cpu().equal(value(n, name)) for n, x in enumerate(values))
    assert json.loads((tmp_path / "out/manifest.json").read_text())["version"] == 3


def test_stored_maps_move_with_their_photos_and_latents_of_another_size_are_refused(tmp_path):
    photos = shardload.convert([scene(20 + n, 30 - n, n) for n in range(6)], tmp_path / "photos")
    loader, crop = DataLoader(photos, 4, device="cpu"), T.RandomCrop(8)
    maps = loader.store(lambda batch: [x[0] > 127 for x in batch[0]], tmp_path / "maps")
    ((images, bright),) = DataLoader(photos.with_fields(b=maps), 6, transform=crop, device="cpu")
    assert bright.equal(images[:, 0] > 127)
    latents = loader.store(lambda batch: [x[:, ::4, ::4] / 2 for x in batch[0]], tmp_path / "z")
    with pytest.raises(UsageError, match="'z'"):
        list(DataLoader(photos.with_fields(z=latents), 6, transform=crop, device="cpu"))


def test_what_cannot_be_stored_is_refused_and_leaves_nothing(tmp_path):
    ds, _ = numbered(tmp_path, 20)
    loader, out = DataLoader(ds, 8, device="cpu"), tmp_path / "out"
    for function, message in [
        (lambda batch: batch[0].sum(), "an entry for each sample"),
        (lambda batch: (batch[0], batch[1]), "or a dict of those"),
        (lambda batch: batch[0][:3], "3 entries of 'x' for 8 samples"),
        (lambda batch: [{"boxes": x} for x in batch[0]], "or a dict of those"),
        (lambda batch: [None] * len(batch[0]), "'x' is None"),
        (lambda batch: {str(len(batch[0])): batch[0]}, "the same keys"),
        (lambda batch: batch[len(batch[0]) < 8], "one type"),
    ]:
        with pytest.raises(UsageError, match=message):
            loader.store(function, out)
    assert not out.exists()
    (tmp_path / "t.csv").write_text("a,label\n1,0\n")
    shardload.convert(tmp_path / "t.csv", tmp_path / "table")
    for own, place, message in [
        (loader, tmp_path, "did not write"),
        (loader, tmp_path / "table", "holds converted files"),
        (DataLoader(shardload.mix([ds, ds]), 8), out, "no mixture"),
        (DataLoader(ds, 8, sampler=range(5)), out, "own order"),
    ]:
        with pytest.raises(UsageError, match=message):
            own.store(pytest.fail, place)
