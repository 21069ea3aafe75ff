"""Fields that are stored as codes give the same bits as those stored in full."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from support import DEVICES, command
from support.compact import SERIES, assert_same_bits, manifest_of, mixed, spoil_a_code, stored_twice

import shardload
from shardload import DataLoader, StorageError, UsageError
from shardload import transforms as T
from shardload._device import transfer
from shardload._store import reader


def shards_of(folder):
    return manifest_of(folder)["splits"]["train"]["shards"]


def widths(folder, field="x"):
    codes = ({c["field"]: c["width"] for c in s.get("codes", ())} for s in shards_of(folder))
    return [each.get(field) for each in codes]


def small_integers(seed=0, shape=(1000, 100)):
    return np.random.default_rng(seed).integers(0, 10, shape).astype(np.float32)


def test_all_that_is_read_is_the_same_to_the_bit(tmp_path, monkeypatch):
    monkeypatch.setattr(transfer, "_TILE_VALUES", 100)
    ds, full = stored_twice(tmp_path, monkeypatch, source := mixed())
    assert widths(tmp_path / "codes") == [1, 2, 1, None, 1, 2]
    found = [s["codes"][0] for s in shards_of(tmp_path / "codes")]
    assert [
        c["series"] if "/" in c["series"] else "listed" for c in found if c["field"] == "x"
    ] == [*filter(None, SERIES)]
    assert_same_bits(ds[:], [*map(torch.from_numpy, source.values())])
    for rows in (
        0,
        403,
        2399,
        [],
        slice(400, 1200),
        slice(390, 800),
        slice(1600, None),
        [900, 1, 1300],
    ):
        assert_same_bits(ds[rows], full[rows])
    for shuffle in (False, True, "blocks"):
        loaders = [
            DataLoader(
                each + full,
                99,
                shuffle,
                seed=1,
                transform=T.Standardize(ds.subset(slice(1600))),
                device="cpu",
            )
            for each in (ds, full)
        ]
        assert_same_bits(*map(list, loaders))
        assert loaders[0].state_dict() == loaders[1].state_dict()
    ours, theirs = (manifest_of(tmp_path / name) for name in ("codes", "full"))
    assert (ours["version"], theirs["version"]) == (3, 1)
    sizes = [
        [s["bytes"] + s.get("saved", 0) for s in m["splits"]["train"].pop("shards")]
        for m in (ours, theirs)
    ]
    assert sizes[0] == sizes[1] and ours["splits"] == theirs["splits"]
    for name in ("codes", "full"):
        command("export", tmp_path / name, tmp_path / f"{name}.parquet")
    assert (tmp_path / "codes.parquet").read_bytes() == (tmp_path / "full.parquet").read_bytes()
    assert "ok" in command("verify", tmp_path / "codes").stdout


def test_pyarrow_alone_reads_the_values(tmp_path, monkeypatch):
    stored_twice(tmp_path, monkeypatch, source := mixed())
    types = {"x": pa.list_(pa.float32(), 7), "ids": pa.list_(pa.int64(), 2), "y": pa.int64()}
    files = sorted((tmp_path / "codes").glob("*.arrow"))
    table = pa.concat_tables(pa.ipc.open_file(f).read_all().cast(pa.schema(types)) for f in files)
    for name in ("x", "ids"):
        assert table[name].combine_chunks().flatten().to_numpy().tobytes() == source[name].tobytes()


@pytest.mark.parametrize(
    "kind",
    [
        "int16",
        "uint16",
        "int32",
        "uint32",
        "int64",
        "uint64",
        "float16",
        "bfloat16",
        "float32",
        "float64",
    ],
)
@pytest.mark.parametrize("values", ["any bits", "counts"])
def test_every_type_keeps_its_bits(tmp_path, kind, values):
    random, dtype = np.random.default_rng(0), getattr(torch, kind)
    picks = random.integers(0, 256, (2000, 70))
    bits = random.integers(0, 256, (256, dtype.itemsize), np.uint8)[picks].reshape(2000, -1)
    x = (
        torch.from_numpy(picks).to(dtype)
        if values == "counts"
        else torch.from_numpy(bits).view(dtype)
    )
    ds = shardload.convert({"x": x}, tmp_path / "ds")
    assert widths(tmp_path / "ds") == [1]
    assert_same_bits([ds[:], *DataLoader(ds, 2000, device="cpu")], [[x], [x]])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", [np.float32, np.float64])
@pytest.mark.parametrize(("most", "series"), [(20.48, "half/100"), (20.49, "+-n/100")])
def test_signed_decimals_are_halves_while_those_are_exact(tmp_path, device, kind, most, series):
    x = (np.random.default_rng(0).integers(-2048, 2049, (3000, 1000)) / 100).astype(kind)
    x[7, :4] = np.nan, -0.0, most, -most
    ds = shardload.convert({"x": x}, tmp_path / "ds")
    (shard,) = shards_of(tmp_path / "ds")
    assert shard["codes"][0]["series"] == series
    column = pa.ipc.open_file(tmp_path / "ds" / shard["file"]).read_all()["x"].combine_chunks()
    assert column.flatten().dictionary_decode().to_numpy().tobytes() == x.tobytes()
    read = torch.cat([batch for (batch,) in DataLoader(ds, 700, device=device)]).cpu()
    assert_same_bits([read, *ds[:]], [torch.from_numpy(x)] * 2)
    command("export", tmp_path / "ds", tmp_path / "x.parquet")
    back = shardload.convert(tmp_path / "x.parquet", tmp_path / "back")
    assert back[:][0].numpy().tobytes() == x.tobytes()


@pytest.mark.parametrize(
    ("last", "width"),
    [
        ([9], 1),
        ([np.nan], 1),
        ([1e30], 1),
        ([300], 1),
        (np.arange(999) / 7, 2),
        (np.arange(70_000) / 7, None),
    ],
    ids=["none", "a gap", "huge", "large", "many", "too many"],
)
def test_late_outliers_are_kept(tmp_path, last, width):
    x = small_integers(shape=(8000, 100))
    x.reshape(-1)[-len(last) :] = last
    assert_same_bits(shardload.convert({"x": x}, tmp_path / "ds")[:], [torch.from_numpy(x)])
    assert widths(tmp_path / "ds") == [width]


def test_tables_shrink_and_info_says_so(tmp_path):
    x = np.random.default_rng(0).normal(size=(1500, 100))
    for name, values, spelling, share in ("a", x, "%.2f", 0.55), ("b", abs(x) * 9, "%d", 0.3):
        np.savetxt(csv := tmp_path / f"{name}.csv", values, spelling, ",")
        ds = shardload.convert(csv, no_target=True)
        assert_same_bits(ds[:], [torch.from_numpy(np.loadtxt(csv, np.float32, delimiter=","))])
        assert shards_of(folder := tmp_path / f"{name}.shards")[0]["bytes"] < share * 4 * x.size
        assert "codes saved" in command("info", folder).stdout
    pq.write_table(
        pa.table({f"c{n}": column for n, column in enumerate(small_integers().T)}),
        tmp_path / "c.parquet",
    )
    shardload.convert(tmp_path / "c.parquet", no_target=True)
    assert widths(tmp_path / "c.shards") == [1]


@pytest.mark.parametrize(
    "source",
    [
        {"x": small_integers()[:100]},
        {"x": np.random.default_rng(0).random((2000, 100), np.float32)},
        {
            "x": np.random.default_rng(0).random((40_000, 32), np.float32),
            "y": np.zeros(40_000, int),
        },
    ],
    ids=["small", "noise", "a small part"],
)
def test_what_saves_little_stays_version_1(tmp_path, source):
    shardload.convert(source, tmp_path / "ds")
    assert manifest_of(tmp_path / "ds")["version"] == 1
    assert list(shards_of(tmp_path / "ds")[0]) == ["file", "rows", "bytes", "id", "checksum"]


def test_ragged_tokens(tmp_path, monkeypatch):
    random = np.random.default_rng(0)
    words = [
        np.arange(200),
        np.arange(900),
        np.arange(-100, 800),
        np.arange(400) * 9999,
        np.arange(10**6),
    ]
    samples = [random.choice(each, random.integers(0, 90)) for each in words for _ in range(300)]
    ds, full = stored_twice(tmp_path, monkeypatch, [{"x": x} for x in samples], "50kB", version=1)
    assert set(widths(tmp_path / "codes")) == {1, 2, None}
    rows = random.permutation(len(samples))
    assert_same_bits(ds[rows]["x"], [torch.from_numpy(samples[row]) for row in rows])
    assert all(np.array_equal(ds[row]["x"], samples[row]) for row in range(0, 1500, 7))
    for options in ({"shuffle": "blocks"}, {"shuffle": True, "bucket": True}):
        orders = [shardload.RankBatchSampler(each, 9, seed=0, **options) for each in (ds, full)]
        assert list(orders[0]) == list(orders[1])
        assert orders[0].state_dict() == orders[1].state_dict()


def test_a_remote_cache_and_few_maps(tmp_path, monkeypatch):
    _, full = stored_twice(tmp_path, monkeypatch, mixed())
    remote = shardload.open(
        (tmp_path / "codes").as_uri(), cache_dir=tmp_path / "kept", cache_limit="40kB"
    )
    monkeypatch.setattr(reader, "MAP_AT_OPEN", 0)
    monkeypatch.setattr(reader, "MAX_MAPS", 2)
    rows = np.random.default_rng(0).permutation(len(full)).tolist()
    for ds in (remote, shardload.open(tmp_path / "codes")):
        assert_same_bits(
            [ds[rows], *DataLoader(ds, batch_sampler=[rows], device="cpu")], [full[rows]] * 2
        )


def test_the_choice_is_kept_until_another_is_given(tmp_path):
    out, parts = tmp_path / "ds", [small_integers(seed) for seed in range(3)]
    for number, x in enumerate(parts):
        np.savez(tmp_path / f"{number}.npz", x=x)
    for flags, width, said in [
        ([], 1, "Wrote"),
        (["--no-compact"], None, "Wrote"),
        (["--no-compact"], None, "up to date"),
        ([], None, "up to date"),
        (["--compact"], 1, "Wrote"),
        (["--no-compact"], None, "Wrote"),
    ]:
        assert said in command("convert", tmp_path / "0.npz", "-o", out, *flags).stdout
        assert widths(out) == [width]
    shardload.convert(tmp_path / "1.npz", out, append=True)
    ds = shardload.convert(tmp_path / "2.npz", out, append=True, compact=True)
    assert widths(out) == [None, None, 1] and np.array_equal(ds[:][0], np.concatenate(parts))
    with pytest.raises(UsageError, match="appended rows"):
        shardload.convert(tmp_path / "0.npz", out, compact=False)
    with pytest.raises(UsageError, match="expected True or False"):
        shardload.convert(tmp_path / "0.npz", out, compact="no")


@pytest.mark.parametrize("when", ["in a copy", "behind a URL", "after its check"])
def test_a_code_without_a_value_is_an_error(tmp_path, monkeypatch, when):
    ds, _ = stored_twice(tmp_path, monkeypatch, mixed())
    ds[:]
    name, folder = spoil_a_code(tmp_path / "codes"), tmp_path / "codes"
    if when != "after its check":
        ds = shardload.open(folder.as_uri() if when == "behind a URL" else folder)
    for rows in ([0], [0, 1700]):
        with pytest.raises(StorageError, match="field 'x' has the code 255, and only 9 values"):
            ds[rows]
    assert name in command("verify", folder, check=False).stderr.replace("\n", "")


@pytest.mark.parametrize(
    "change", [{"width": 2}, {"width": 3}, {"size": 10}, {"size": 0}, {"field": "z"}], ids=str
)
def test_codes_that_the_manifest_misstates_are_refused(tmp_path, monkeypatch, change):
    stored_twice(tmp_path, monkeypatch, mixed())
    manifest = manifest_of(tmp_path / "codes")
    manifest["splits"]["train"]["shards"][0]["codes"][0] |= change
    del manifest["checksum"]
    (tmp_path / "codes" / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(StorageError, match="damaged"):
        shardload.open(tmp_path / "codes")
