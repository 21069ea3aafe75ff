"""Indexing, views, statistics and Standardize."""

import io
import pickle

import numpy as np
import pyarrow as pa
import pytest
import torch
from support import DEVICES
from support.numbered import numbered
from torch.testing import assert_close
from torch.utils.data import Subset, TensorDataset

import shardload
from shardload import UsageError
from shardload import transforms as T
from shardload._store import rows as view


@pytest.mark.parametrize(
    "index",
    [
        0, -1, np.int32(77), torch.tensor(5), slice(10, 150), slice(None, None, 7), slice(5, 5),
        [199, 0, 0, -3], [], np.array([3, 100]), torch.tensor([9, 1]), torch.arange(200) % 3 == 0,
    ],
)  # fmt: skip
def test_indexing_is_that_of_a_tensor_dataset(tmp_path, index):
    ds, x = numbered(tmp_path, 200)
    assert_close(ds[index], TensorDataset(x, torch.arange(200))[index], rtol=0, atol=0)


@pytest.mark.parametrize(
    "index", [200, -201, [0, 200], [0.5], [True, False], np.uint64([2**64 - 1])]
)
def test_a_wrong_index_raises(tmp_path, index):
    with pytest.raises(IndexError):
        numbered(tmp_path, 200)[0][index]


def test_what_indexing_gives_is_a_copy(tmp_path):
    ds, x = numbered(tmp_path, 20)
    ds[3][0].zero_()
    ds[:][0].zero_()
    assert torch.equal(ds[:][0], x)


def test_views_compose_and_pickle_as_a_path(tmp_path, monkeypatch):
    _, x = numbered(tmp_path, 5000, 50, "100kB")
    monkeypatch.chdir(tmp_path)
    ds = shardload.open("5000.shards")
    monkeypatch.chdir("/")
    assert len(pickle.dumps(ds)) < 1000
    some = pickle.loads(pickle.dumps(ds.subset(range(100, 0, -10)).select("y", "x").subset([1, 4])))
    assert some.field_names == ("y", "x")
    assert_close(some[:], (torch.tensor([90, 60]), x[[90, 60]]), rtol=0, atol=0)
    assert some.column("y").tolist() == [90, 60]
    with pytest.raises(UsageError, match="no field 'z'; it has 'x', 'y'"):
        ds.select("z")


@pytest.mark.parametrize("shares", [[0.9, 0.1], [0.3, 0.3, 0.4], [100, 3]])
def test_random_split_has_torchs_sizes_and_each_row_once(tmp_path, shares):
    ds, _ = numbered(tmp_path, 103)
    parts = [part[:][1].tolist() for part in ds.random_split(shares, seed=1)]
    assert list(map(len, parts)) == list(map(len, torch.utils.data.random_split(ds, shares)))
    assert sorted(row for part in parts for row in part) == list(range(103))
    assert parts == [part[:][1].tolist() for part in ds.random_split(shares, seed=1)]
    assert parts != [part[:][1].tolist() for part in ds.random_split(shares, seed=2)]
    with pytest.raises(UsageError, match="add up to"):
        ds.random_split([0.5, 0.6])


def awkward(rows=3001):
    """Ties, signed zeros, a constant, a far offset, a huge range, gaps and an empty column."""
    random = np.random.default_rng(0)
    x = random.normal(size=(rows, 12))
    x[:, 0] = random.integers(-2, 3, rows)
    x[:, 1] = np.where(random.random(rows) < 0.5, -0.0, 0.0)
    x[:, 2] = 0.1
    x[:, 3] += 1e6
    x[:, 4] *= 10.0 ** random.integers(-12, 12, rows)
    x[random.random(rows) < 0.4, 5] = np.nan
    x[:, 6] = np.nan
    return x


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("rows", [slice(None), slice(5, None, 3)])
def test_stats_agree_with_numpy(tmp_path, rows):
    x = awkward()
    ds = shardload.convert({"x": x}, tmp_path / "out", shard_size="20kB")
    stats, x = (ds if rows == slice(None) else ds.subset(rows)).stats("x"), x[rows]
    np.testing.assert_allclose(stats.mean, np.nanmean(x, 0), rtol=1e-10)
    np.testing.assert_allclose(stats.std, np.nanstd(x, 0, ddof=1), rtol=1e-9, atol=1e-14)
    np.testing.assert_array_equal([stats.min, stats.max], [np.nanmin(x, 0), np.nanmax(x, 0)])
    assert stats.missing.tolist() == np.isnan(x).sum(0).tolist()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("group_size", [1, 4, 12])
@pytest.mark.parametrize("part", [None, 0, 1])
def test_standardize_agrees_with_torch(tmp_path, dtype, group_size, part):
    x = torch.from_numpy(awkward()).to(dtype)
    ds = shardload.convert({"x": x.view(-1, 3, 4)}, tmp_path / "out", shard_size="20kB")
    ds = ds if part is None else ds.random_split([2000, 1001])[part]
    scale = T.Standardize(ds, center="median", group_size=group_size)
    for start in range(0, 12, group_size):
        values = ds[:][0].flatten(1)[:, start : start + group_size].flatten()
        values = values[~values.isnan()]
        median, std = (values.median(), values.double().std()) if len(values) else (0, 1)
        columns = slice(start, start + group_size)
        assert (scale.center.flatten()[columns] == median).all()
        assert scale.scale.flatten()[columns].tolist() == pytest.approx(
            [float(std) if std > 1e-12 else 1] * group_size, rel=1e-6
        )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int16, torch.bool])
def test_standardize_in_the_loader_and_restored_for_inference(tmp_path, device, dtype):
    x = (
        (torch.randn(400, 700, generator=torch.Generator().manual_seed(0)) * 3 + 2)
        .round()
        .to(dtype)
    )
    ds = shardload.convert({"x": x}, tmp_path / "out")
    scale = T.Standardize(Subset(ds, range(300)))
    expected = (x.float() - x[:300].float().mean(0)) / x[:300].float().std(0)
    ((loaded,),) = shardload.DataLoader(ds, 400, transform=scale, device=device)
    assert_close(loaded.cpu(), expected.to(loaded.dtype), atol=1e-4, rtol=1e-2)

    torch.save(torch.nn.Sequential(scale).state_dict(), saved := io.BytesIO())
    restored = torch.nn.Sequential(T.Standardize())
    restored.load_state_dict(torch.load(io.BytesIO(saved.getvalue())))
    assert_close(restored(x[7]), loaded[7].cpu())


def test_standardize_puts_zero_for_nan_and_names_what_it_cannot_do(tmp_path):
    ds = shardload.convert({"x": np.float32([[1, 0], [np.nan, 0], [3, np.inf]])}, tmp_path / "out")
    scale = T.Standardize(ds.subset([0, 1]))
    assert next(iter(shardload.DataLoader(ds, 2, transform=scale)))[0].tolist() == [[0, 0], [0, 0]]
    for call, message in (
        (lambda: T.Standardize(ds), "Column 1 .* infinity"),
        (lambda: T.Standardize(ds, group_size=3), "divisor of the 2 columns"),
        (lambda: T.Standardize(ds, center="mode"), "center is 'mode'"),
        (lambda: scale(torch.zeros(4, 1)), r"shape \(2,\)"),
    ):
        with pytest.raises(UsageError, match=message):
            call()


@pytest.mark.parametrize("read_only", [False, True])
def test_medians_are_computed_once_for_each_view(tmp_path, monkeypatch, read_only):
    ds, x = numbered(tmp_path, 3000, 800, "1MB")
    calls, medians, exclusive = [], view.medians, view.exclusive

    def lock(path):  # permissions do not stop root, who may be running this
        if read_only and tmp_path in path.parents:
            raise PermissionError(path)
        return exclusive(path)

    monkeypatch.setattr(view, "medians", lambda *given: calls.append(1) or medians(*given))
    monkeypatch.setattr(view, "exclusive", lock)
    for rows in (slice(2000), slice(1000, None), slice(2000)):
        again = shardload.open(tmp_path / "3000.shards").subset(rows)
        assert torch.equal(T.Standardize(again, "median").center, x[rows].median(0).values)
    assert len(calls) == 2
    assert any(tmp_path.rglob("*.npz")) != read_only
    assert len(ds) == 3000


def test_standardize_of_pictures_refuses_to_follow_a_rescaling():
    scale = T.Standardize()
    scale.load_state_dict({"center": torch.full((3, 1, 1), 120.0), "scale": torch.ones(3, 1, 1)})
    with pytest.raises(UsageError, match="from 0 to 255"):
        shardload.DataLoader(TensorDataset(torch.zeros(1, 3, 2, 2)), transform=[T.ToFloat(), scale])


@pytest.fixture
def small(tmp_path):
    columns = {"a": [0.5, 1.5], "b": [5.5, 6.5], "c": ["u", "v"], "label": [1, 0]}
    return shardload.convert(pa.table(columns), tmp_path / "small")


def test_a_field_made_of_columns_hides_the_stored_one_of_its_name(small):
    assert small.select(["a"], ["b"]).column("y").tolist() == [5.5, 6.5]
    assert small.select(["a"], ["b"]).column("label").tolist() == [1, 0]
    with pytest.raises(UsageError, match=r"'y' has the columns 'a'.*'b'"):
        small.select("cat", ["a", "b"]).random_split([1, 1], stratify="y")
    again = small.select(["a"], ["a", "b"], "y").select("field1", ["b"], "y").as_dict()
    assert [len(values) for values in [*again[0].values()][:2]] == [2, 1]


def test_targets_are_never_the_inputs(small, tmp_path):
    for fields in (("x", "cat"), ("y", "x"), ("x", "y", "a"), ("x",)):
        assert small.select(*fields).targets == [1, 0]
    assert small.select(["a"], "b").targets == [5.5, 6.5]
    samples = [{"ids": np.ones(2), "label": n, "attention_mask": np.ones(2)} for n in (3, 4)]
    assert shardload.convert(samples, tmp_path / "dicts").targets == [3, 4]


def test_loaders_do_not_pass_over_a_subclass_indexing(small):
    class Negated(shardload.Dataset):
        def __getitem__(self, index):
            return -super().__getitem__(index)[-1]

    small.__class__ = Negated
    for loader in (shardload.DataLoader, torch.utils.data.DataLoader):
        assert next(iter(loader(small, 2))).tolist() == [-1, 0]


@pytest.mark.parametrize("form", [torch.clone, torch.Tensor.numpy, torch.Tensor.tolist, list])
def test_a_subset_by_a_column_of_indices_gives_what_indexing_gives(tmp_path, form):
    ds, x = numbered(tmp_path, 9)
    rows, tensors = (torch.arange(9) % 2).nonzero(), TensorDataset(*ds[:])
    for whole in (ds, tensors):
        subset = Subset(whole, form(rows))
        for kind in (shardload.DataLoader, torch.utils.data.DataLoader):
            for each in (subset, Subset(subset, range(4))):
                ((xs, ys),) = kind(each, 4)
                assert xs.cpu().equal(x[rows]) and ys.cpu().equal(rows)
    pairs = Subset(tensors, form(rows.view(2, 2)))
    assert next(iter(shardload.DataLoader(pairs, 2)))[1].tolist() == [[1, 3], [5, 7]]
