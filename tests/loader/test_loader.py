"""What the loader delivers, from shards and from torch's data sets."""

import collections
import inspect
import pickle
from functools import partial

import numpy as np
import pytest
import torch
from support import DEVICES
from support.numbered import flat, labels, numbered, table
from torch.testing import assert_close
from torch.utils import data

import shardload
from shardload import DataLoader, RankBatchSampler, UsageError, collate
from shardload import transforms as T
from shardload._store import reader

X, Y = table(53)
Pair = collections.namedtuple("Pair", "x y")


class Doubled(data.TensorDataset):
    def __getitem__(self, index):
        return self.tensors[0][index] * 2, self.tensors[1][index]


class Stream(data.IterableDataset):
    def __iter__(self):
        return ({"x": x, "y": int(y)} for x, y in zip(X, Y, strict=True))


def seeded():
    return torch.Generator().manual_seed(4)


def summed(samples):
    assert all(sample[0].is_cpu for sample in samples)
    return {"sum": sum(sample[0] for sample in samples), "count": len(samples)}


CALLS = {
    "defaults": lambda ds: (ds, {}),
    "batches": lambda ds: (ds, {"batch_size": 8}),
    "drop_last": lambda ds: (ds, {"batch_size": 8, "drop_last": True}),
    "workers": lambda ds: (ds, {"batch_size": 8, "num_workers": 2, "persistent_workers": True}),
    "single": lambda ds: (ds, {"batch_size": None}),
    "list sampler": lambda ds: (ds, {"batch_size": 2, "sampler": [5, 5, -1, 0, 9]}),
    "random": lambda ds: (
        ds,
        {"batch_size": 8, "sampler": data.RandomSampler(ds, generator=seeded())},
    ),
    "weighted": lambda ds: (
        ds,
        {"batch_size": 8, "sampler": data.WeightedRandomSampler(Y, 99, generator=seeded())},
    ),
    "distributed": lambda ds: (ds, {"batch_size": 4, "sampler": data.DistributedSampler(ds, 2, 1)}),
    "batch sampler": lambda ds: (ds, {"batch_sampler": [[1], [7, 3, 2], np.array([50, 0])]}),
    "our sampler": lambda ds: (
        ds,
        {"batch_sampler": RankBatchSampler(ds, 5, shuffle=True, seed=1)},
    ),
    "batch as index": lambda ds: (ds, {"batch_size": None, "sampler": [[1, 2], [9, 4, 0]]}),
    "collate_fn": lambda ds: (ds, {"batch_size": 8, "collate_fn": summed}),
    "default_collate": lambda ds: (ds, {"batch_size": 8, "collate_fn": data.default_collate}),
    "lists": lambda ds: (ds, {"batch_size": 8, "collate_fn": collate.lists}),
    "padded": lambda ds: (ds, {"batch_size": 8, "collate_fn": collate.padded}),
    "subset": lambda ds: (
        data.Subset(data.Subset(ds, range(9, 50)), [8, 2, 30, -1]),
        {"batch_size": 3},
    ),
    "concat": lambda ds: (
        data.Subset(ds + data.Subset(ds, [4, 2]) + ds, range(107, 0, -3)),
        {"batch_size": 20},
    ),
    "with tensors": lambda ds: (ds + data.TensorDataset(-X, Y), {"batch_size": 20}),
    "mixed concat": lambda ds: (ds + data.TensorDataset(-X, Y) + Doubled(X, Y), {"batch_size": 20}),
}
OTHERS = {
    "subclass": (Doubled(X, Y), {"batch_size": 8, "num_workers": 2}),
    "iterable": (Stream(), {"batch_size": 8, "drop_last": True}),
    "named tuples": ([Pair(x, y) for x, y in zip(X, Y, strict=True)], {"batch_size": 8}),
    "strided": (data.TensorDataset(X.T.contiguous().T[:, 1:], X[:, 0], Y > 9), {"batch_size": 8}),
    "odd types": (data.TensorDataset(X.bfloat16(), X.cfloat(), X[:, :0]), {"batch_size": 8}),
    "with gradients": (data.TensorDataset(X.clone().requires_grad_(), Y), {"batch_size": 8}),
}


def assert_same_batches(make, device):
    (dataset, options), (_, same_options) = make(), make()
    ours, theirs = (
        DataLoader(dataset, **options, device=device),
        data.DataLoader(dataset, **same_options),
    )
    for _ in range(2):
        batches = list(ours)
        assert_close(batches, list(theirs), rtol=0, atol=0, check_device=False)
        leaves = torch.utils._pytree.tree_leaves(batches)
        assert {leaf.device.type for leaf in leaves if torch.is_tensor(leaf)} == {device}
    if not isinstance(dataset, data.IterableDataset):
        assert len(ours) == len(theirs)
    return batches


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", ["shards", "tensors", "subclass"])
@pytest.mark.parametrize("call", CALLS)
def test_torchs_calls_give_torchs_batches(tmp_path, call, kind, device):
    dataset = data.TensorDataset(X, Y) if kind == "tensors" else Doubled(X, Y)
    if kind == "shards":
        dataset = numbered(tmp_path, 53, shard_size=200)[0]
    assert_same_batches(partial(CALLS[call], dataset), device)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", OTHERS)
def test_other_data_sets_give_torchs_batches(name, device):
    dataset, options = OTHERS[name]
    batch = assert_same_batches(lambda: (dataset, options), device)[0]
    assert type(batch) is type(next(iter(data.DataLoader(dataset, **options))))


def test_every_argument_of_torchs_loader_is_taken_in_its_place():
    ours, theirs = (inspect.signature(c).parameters.values() for c in (DataLoader, data.DataLoader))
    assert [(p.name, p.kind, p.default) for p in ours][: len(theirs)] == [
        (p.name, p.kind, p.default) for p in theirs
    ]


def test_who_is_divided(tmp_path, monkeypatch):
    ds, tensors = numbered(tmp_path, 53)[0], data.TensorDataset(X, Y)
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    odd, everything = list(range(1, 53, 2)), list(range(53))
    sampler = data.DistributedSampler(ds, 2, 1)
    for loader, expected in (
        (DataLoader(ds, 4), odd),
        (DataLoader(data.Subset(ds, range(20)) + data.Subset(ds, range(20, 53)), 4), odd),
        (DataLoader(ds, 4, distributed=False), everything),
        (DataLoader(tensors, 4), everything),
        (DataLoader(tensors, 4, distributed=True), odd),
        (DataLoader(Doubled(X, Y), 4), everything),
        (DataLoader(Doubled(X, Y), 4, distributed=True), odd),
        (DataLoader(ds, 4, sampler=sampler, distributed=True), list(sampler)),
    ):
        assert flat(labels(loader)) == expected == list(loader.sampler)
        assert loader.num_samples == len(loader.sampler) == len(expected)
        assert loader.timing().samples_per_second > 0 < loader.timing().waiting <= 1


def test_a_foreign_sampler_gets_set_epoch_and_has_no_state(tmp_path):
    ds, _ = numbered(tmp_path, 53)
    sampler = data.DistributedSampler(ds, 2, 1)
    for options in ({"sampler": sampler}, {"batch_sampler": data.BatchSampler(sampler, 4, False)}):
        loader, sampler.epoch = DataLoader(ds, **options), 0
        loader.set_epoch(7)
        assert sampler.epoch == 7
        with pytest.raises(UsageError, match="RankBatchSampler"):
            loader.state_dict()
        with pytest.raises(UsageError, match="RankBatchSampler"):
            loader.gather([])


@pytest.mark.slow
def test_shards_work_in_torchs_loader_with_spawned_workers(tmp_path):
    ds, x = numbered(tmp_path, 53)
    loader = data.DataLoader(
        ds.subset(range(3, 53)), 16, num_workers=1, multiprocessing_context="spawn"
    )
    assert torch.equal(torch.cat([batch for batch, _ in loader]), x[3:])


@pytest.mark.parametrize("device", DEVICES)
def test_batches_do_not_depend_on_shards_threads_or_cache(tmp_path, device, monkeypatch):
    expected = flat(RankBatchSampler(range(9000), 64, shuffle=True, seed=2))
    for size, threads, cache in (("9MB", 1, "none"), ("50kB", 3, "device"), ("3kB", 0, "auto")):
        if size == "3kB":  # more shards than may be mapped at once
            monkeypatch.setattr(reader, "MAP_AT_OPEN", 0)
            monkeypatch.setattr(reader, "MAX_MAPS", 50)
        ds, x = numbered(tmp_path / size, 9000, 9, size)
        loader = DataLoader(ds, 64, True, num_workers=threads, seed=2, cache=cache, device=device)
        for _ in range(2):
            loader.set_epoch(0)
            got_x, got_y = (torch.cat(column).cpu() for column in zip(*loader, strict=True))
            assert got_y.tolist() == expected and torch.equal(got_x, x[got_y])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", ["shards", "tensors"])
def test_a_batch_is_yours(tmp_path, device, kind):
    ds, x = numbered(tmp_path, 2000)
    ds = ds if kind == "shards" else data.TensorDataset(x.clone(), torch.arange(2000))
    loader = DataLoader(ds, 10, device=device)
    weight, kept, total = torch.ones(5, device=device, requires_grad=True), [], 0
    for _ in range(2):
        for number, (batch, y) in enumerate(loader):
            if number % 2:
                batch.zero_().add_(weight)
            else:
                kept.append((batch, y))
                total = total + (batch * weight).sum()
    total.backward()  # would fail if a write to a neighbour counted as one to a saved batch
    assert all(torch.equal(batch.cpu(), x[y.cpu()]) for batch, y in kept)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", ["shards", "tensors", "other"])
@pytest.mark.parametrize("batch_size", [8, None])
def test_transforms_mean_one_sample_and_batch_transforms_the_batch(
    tmp_path, device, kind, batch_size
):
    ds, x = numbered(tmp_path, 53)
    scale = T.Standardize(ds)
    source = {
        "shards": ds,
        "tensors": data.TensorDataset(x, Y),
        "other": list(zip(x, Y, strict=True)),
    }
    before = x.clone()
    for steps, expected in (
        ([scale, lambda row: row.cumsum(0), scale], scale(scale(x).cumsum(1))),
        (lambda row: row.cumsum(0), x.cumsum(1)),
    ):
        loader = DataLoader(
            source[kind],
            batch_size,
            transform=steps,
            batch_transform=lambda b: -b[0],
            device=device,
        )
        assert_close((torch.cat if batch_size else torch.stack)(list(loader)).cpu(), -expected)
    assert torch.equal(x, before)


def test_dicts_pickling_and_gather_in_one_process(tmp_path):
    ds, x = numbered(tmp_path, 53)
    loader = DataLoader(ds, 8, shuffle=True, as_dict=True)
    with pytest.raises(UsageError, match="no pass"):
        loader.gather([])
    batches = list(loader)
    assert torch.equal(loader.gather(torch.cat([batch["x"] for batch in batches])), x)
    names = [str(y) for batch in batches for y in batch["y"].tolist()]
    assert loader.gather(names) == list(map(str, range(53)))
    with pytest.raises(UsageError, match="got 7 outputs for 53 samples"):
        loader.gather(batches)
    assert_close(list(pickle.loads(pickle.dumps(loader))), list(loader))
    names = [str(y) for batch in loader for y in batch["y"].tolist()]
    next(iter(loader))  # a peek is no pass
    assert loader.gather(names) == list(map(str, range(53)))
    list(zip(range(2), loader, strict=False))
    with pytest.raises(UsageError, match="ended after 2 of 7"):
        loader.gather(names)
    loader = DataLoader(ds, 8, drop_last=True)
    with pytest.raises(UsageError, match="missed 5 of 53"):
        loader.gather(flat(labels(loader)))


@pytest.mark.parametrize("shuffle", [False, True])
def test_gather_after_a_look_at_the_only_batch(tmp_path, shuffle):
    loader, rows = DataLoader(numbered(tmp_path, 20)[0], 32, shuffle), list(range(20))
    assert loader.gather(next(iter(loader))[1]).tolist() == rows
    outputs = flat(labels(loader))
    for _ in range(2):
        next(iter(loader))
        if shuffle:
            with pytest.raises(UsageError, match="right after one loop"):
                loader.gather(outputs)
        else:
            assert loader.gather(outputs) == rows
    assert loader.gather(flat(labels(loader))) == rows
    assert [loader.gather(y).tolist() for _, y in loader] == [rows]


@pytest.mark.parametrize("batch_size", [8, 32])
@pytest.mark.parametrize("inside", [next, list])
def test_gather_does_not_guess_which_of_two_loops_is_meant(tmp_path, batch_size, inside):
    loader, outputs = DataLoader(numbered(tmp_path, 20)[0], batch_size, True), []
    for _, y in loader:
        outputs += y.tolist()
        inside(iter(loader))
    if (batch_size, inside) == (8, next):
        assert loader.gather(outputs) == list(range(20))
    else:
        with pytest.raises(UsageError, match="either of two passes"):
            loader.gather(outputs)


def test_padded_fills_after_the_data():
    samples = [(torch.ones(1, 2), {"ids": [1, 2, 3]}, 5), (torch.ones(2, 1), {"ids": []}, 6)]
    image, extra, label = collate.padded(samples, value=-1)
    assert image.tolist() == [[[1, 1], [-1, -1]], [[1, -1], [1, -1]]]
    assert extra["ids"].tolist() == [[1, 2, 3], [-1, -1, -1]] and label.tolist() == [5, 6]
    assert collate.lists([("a", 1), ("b", 2)]) == (["a", "b"], [1, 2])
    assert_close(
        collate.stack([(1, 2.0), (3, 4.0)]), (torch.tensor([1, 3]), torch.tensor([2.0, 4]).double())
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sampler": [0], "shuffle": True}, "leave shuffle= out"),
        ({"batch_sampler": [[0]], "batch_size": 2}, "batch_sampler= sets the batches"),
        ({"sampler": RankBatchSampler(Y, 2)}, "pass it as batch_sampler="),
        ({"batch_sampler": RankBatchSampler(range(99), 2)}, "same data set"),
        ({"batch_sampler": RankBatchSampler(range(9), 2)}, "same data set"),
        ({"batch_sampler": RankBatchSampler(Y, 2), "seed": 1}, "give it the seed="),
        ({"cache": "device"}, "is for shards"),
        ({"cache": "gpu"}, "cache is 'gpu'"),
        ({"device": "cuda:99"}, "torch sees"),
        ({"device": "gpu"}, "device is 'gpu'"),
        ({"distributed": "auto"}, "distributed is 'auto'"),
        ({"transform": 3}, "transform="),
        ({"as_dict": True}, "field names"),
        ({"dataset": "ds.shards"}, "shardload.open"),
        ({"dataset": Stream(), "distributed": True}, "IterableDataset"),
    ],
)
def test_wrong_arguments_are_named(options, message):
    with pytest.raises(UsageError, match=message):
        list(DataLoader(**{"dataset": data.TensorDataset(X, Y), **options}))


def test_a_sampler_out_of_range_raises(tmp_path):
    with pytest.raises(IndexError, match="53 is out of range"):
        list(DataLoader(numbered(tmp_path, 53)[0], 2, sampler=[0, 1, 53]))


@pytest.mark.parametrize(
    ("current", "variables", "expected", "warns"),
    [
        (0, {}, 0, False),
        (2, {"LOCAL_RANK": "1"}, 2, False),
        (0, {"LOCAL_RANK": "5", "RANK": "5", "WORLD_SIZE": "8"}, 1, False),
        (0, {"RANK": "1", "WORLD_SIZE": "2"}, 0, True),
    ],
)
def test_the_automatic_device_on_four_pretended_gpus(
    monkeypatch, recwarn, current, variables, expected, warns
):
    for name, value in {"is_available": True, "device_count": 4, "current_device": current}.items():
        monkeypatch.setattr(torch.cuda, name, lambda value=value: value)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert DataLoader(range(4)).device == torch.device("cuda", expected)
    assert any(w.category is shardload.ShardloadWarning for w in recwarn) == warns


@pytest.mark.parametrize("device", DEVICES)
def test_a_subset_may_change_between_passes(tmp_path, device):
    subset = data.Subset(numbered(tmp_path, 53)[0], [0, 1])
    loader = DataLoader(subset, 8, device=device, cache="device")
    for subset.indices in ([0, 1], [0, 1], [7, 8], [7, 8], [50, 9, 4]):
        assert labels(loader) == [subset.indices]


def test_assignments_take_effect_or_raise():
    loader = DataLoader[tuple](data.TensorDataset(X, Y), 50)
    loader.collate_fn = len
    assert list(loader) == [50, 3] and len(iter(loader)) == 2
    with pytest.raises(ValueError, match="batch_size cannot change"):
        loader.batch_size = 8


def test_an_error_is_never_taken_for_the_end_of_the_epoch():
    partners = iter(range(2))
    batches = iter(DataLoader(range(9), batch_transform=lambda batch: next(partners)))
    assert [next(batches), next(batches)] == [0, 1]
    with pytest.raises(RuntimeError, match="StopIteration"):
        next(batches)
    with pytest.raises(UsageError, match="ended with an error"):
        next(batches)


def test_a_field_selected_twice_is_two_tensors(tmp_path):
    ds, x = numbered(tmp_path, 53)
    ((scaled, plain),) = DataLoader(
        ds.select("x", "x"), 53, transform=T.Standardize(ds), device="cpu"
    )
    assert torch.equal(plain, x) and not torch.equal(scaled, x)


def test_joined_tables_with_other_codes_are_refused(tmp_path):
    for name, kinds in (("a", "cat dog"), ("b", "dog fox")):
        rows = "".join(f"1,{kind}\n" for kind in kinds.split() * 3)
        (tmp_path / f"{name}.csv").write_text(f"size,label\n{rows}")
    parts = [shardload.convert(tmp_path / f"{name}.csv") for name in "ab"]
    with pytest.raises(UsageError, match="classes of field 'y'"):
        DataLoader(torch.utils.data.ConcatDataset(parts))


def test_a_subset_by_keys_has_a_state():
    loaders = [DataLoader(data.Subset({"a": 1, "b": 2}, [key])) for key in "aab"]
    one, same, other = (loader.state_dict()["data"] for loader in loaders)
    assert one == same != other
