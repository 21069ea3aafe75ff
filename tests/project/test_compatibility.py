"""What a release has promised, kept in released/. Add to those files, and never make them again."""

import inspect
import json
import os
import shutil

import numpy as np
import pytest
import torch
import typer
from support import command, deliveries, releases
from support.deliveries import RELEASED, flattened

import shardload
from shardload._cli import app
from shardload._convert.convert import convert
from shardload._convert.formats import _formats, format_of
from shardload._convert.inputs import resolve
from shardload._convert.keywords import options_from
from shardload._convert.released import fingerprints

#: Between the loader and its transforms.
INTERNAL = ("on_batch", "on_columns", "check_parts", "while_reading", "place_in", "planned", "draw")
INTERNAL += ("draws_key", "takes_jpegs", "windows", "outputs", "picks", "terms", "draws_sizes")
INTERNAL += ("check_columns", "draw_parameters", "transforms")
FRAMEWORKS = ("accelerate", "fabric", "transformers")
LATER = ("checksum", "flags", "memo")
KINDS = ["table", "arrays", "pixels", "photos", "detection"]


def stored(name):
    return json.loads((RELEASED / f"{name}.json").read_text())


def signatures():
    """Each public name, with its parameters as [name, kind, default] if it is callable."""
    found = {}
    integrations = (getattr(shardload.integrations, name) for name in FRAMEWORKS)
    for module in (shardload, shardload.collate, shardload.transforms, *integrations):
        for name in module.__all__:
            found[f"{module.__name__}.{name}"] = value = getattr(module, name)
            if inspect.isclass(value):
                hidden = INTERNAL if module is shardload.transforms else ()
                members = {n: m for n, m in vars(value).items() if n[0] != "_" and n not in hidden}
                found.update({f"{module.__name__}.{name}.{n}": m for n, m in members.items()})
    return {name: parameters(value) for name, value in found.items()}


def parameters(value):
    if not callable(value) or (inspect.isclass(value) and issubclass(value, Exception)):
        return []
    if value is shardload.Dataset:  # made only by open and convert
        return []
    if inspect.isclass(value) and ".integrations." in value.__module__:  # takes the framework's
        return []
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(value).parameters.values()
    ]


def flags():
    main = typer.main.get_command(app)
    commands = {"": main, **main.commands}
    return {
        name: sorted(
            flag for p in each.params for flag in (*p.opts, *p.secondary_opts) if flag[0] == "-"
        )
        for name, each in commands.items()
    }


def plain(value):
    if isinstance(value, torch.Tensor):
        return [str(value.dtype), list(value.shape), value.flatten().tolist()]
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return [plain(item) for item in value] if isinstance(value, list | tuple) else value


def contents(path):
    ds = shardload.open(path)
    described = {n: [f.columns, f.categories, f.classes] for n, f in ds.fields.items()}
    return plain([described, ds[:], {name: ds.select(name)[:] for name in ds.fields}])


def resumed(case):
    """The next batches of a state, on rank 1 of 2."""
    data = range(case["size"]) if "size" in case else shardload.open(RELEASED / "v1-table.shards")
    sampler = shardload.RankBatchSampler(data, 2, rank=1, world_size=2, **case["options"])
    sampler.load_state_dict(case["state"])
    return [batch for _, batch in zip(range(4), sampler, strict=False)]


def of_views(name):
    """Over the table that has been appended to."""
    ds = shardload.open(RELEASED / "v2-appended.shards")
    tokens = shardload.open(RELEASED / "v2-tokens.shards")
    data, options = {
        "windows": (ds.windows(4, 2, stride=2, by="city"), {}),
        "a stretch of windows": (ds.windows(3).subset(slice(5, 50)), {}),
        "two mixed": (shardload.mix([ds, ds.subset(range(9))], [7, 3]), {}),
        "three mixed": (shardload.mix([ds, ds + ds, ds.subset(range(9))], [5, 3, 2]), {}),
        "buckets": (tokens, {"bucket": True}),
        "stratified": (ds.random_split([0.7, 0.3], 1, stratify="label")[0], {}),
        "split by": (ds.random_split([0.5, 0.5], 1, by="size")[0], {}),
    }[name]
    return shardload.RankBatchSampler(data, 3, shuffle=True, rank=1, world_size=2, **options)


@pytest.mark.parametrize("file", ["signatures", "v2-signatures", "v3-signatures"])
def test_every_released_call_still_works(file):
    today = signatures()
    for name, released in stored(file).items():
        assert name in today, f"{name} is gone"
        positional = [p for p in released if p[1].startswith("POSITIONAL")]
        assert today[name][: len(positional)] == positional, name
        assert all(parameter in today[name] for parameter in released), name
        added = [p for p in today[name] if p not in released]
        assert all(default is not None or "VAR" in kind for _, kind, default in added), name


@pytest.mark.parametrize("file", ["flags", "v2-flags", "v3-flags"])
def test_every_released_flag_is_still_there(file):
    today = flags()
    for name, released in stored(file).items():
        assert set(released) <= set(today[name]), name


@pytest.mark.parametrize("kind", KINDS)
def test_version_1_shards_open_whole(kind):
    path = RELEASED / f"v1-{kind}.shards"
    assert json.dumps(contents(path)) == json.dumps(stored("v1-contents")[kind])
    assert "ok" in command("verify", path).stdout


@pytest.mark.parametrize("case", stored("v1-states"))
def test_version_1_states_go_on_with_the_same_samples(case):
    assert resumed(case) == case["next"]


@pytest.mark.parametrize("case", deliveries.CASES, ids=str)
def test_version_1_passes_deliver_the_same(case, tmp_path):
    found, expected = deliveries.passes(case, tmp_path, device="cpu"), stored("v1-deliveries")
    assert flattened(found) == pytest.approx(flattened(expected[str(case)]), abs=0.01)


@pytest.mark.gpu
@pytest.mark.parametrize("cache", ["none", "auto"])
@pytest.mark.parametrize("case", deliveries.CASES, ids=str)
def test_version_1_passes_deliver_the_same_on_a_gpu(case, cache, tmp_path):
    found = deliveries.passes(case, tmp_path, cache=cache, decode="cpu")
    expected = stored("v1-deliveries")[str(case)]
    assert flattened(found) == pytest.approx(flattened(expected), abs=0.01)


@pytest.mark.parametrize("kind", ["appended", "tokens", "masks", "pictured"])
def test_the_second_releases_shards_open_whole(kind):
    path = RELEASED / f"v2-{kind}.shards"
    assert json.dumps(contents(path)) == json.dumps(stored("v2-contents")[kind])
    assert "ok" in command("verify", path).stdout


def test_version_3_shards_open_whole():
    for name, expected in stored("v3-contents").items():
        assert json.dumps(contents(path := RELEASED / f"v3-{name}.shards")) == json.dumps(expected)
        assert "ok" in command("verify", path).stdout


def test_version_3_shards_with_float16_codes_open_whole():
    x = np.tile(np.append(np.arange(-300, 300) / 100, [np.nan, -0.0]).astype(np.float32), 440)
    ds = shardload.open(path := RELEASED / "v3-halves.shards")
    assert ds[:][0].numpy().tobytes() == x.tobytes()
    assert "ok" in command("verify", path).stdout


def test_the_second_releases_states_go_on_with_the_same_samples():
    for name, case in stored("v2-states").items():
        (sampler := of_views(name)).load_state_dict(case["state"])
        assert [list(sampler), list(sampler)] == case["next"], name


@pytest.mark.parametrize("case", stored("v3-mixtures"))
def test_a_released_mixture_with_an_unused_part_goes_on_with_the_same_samples(case):
    mixture = shardload.mix(
        [range(7 + 4 * n) for n in range(len(case["weights"]))], case["weights"]
    )
    sampler = shardload.RankBatchSampler(mixture, 3, shuffle=True, rank=1, world_size=2)
    sampler.load_state_dict(case["state"])
    assert [list(sampler), list(sampler)] == case["next"]


def test_the_second_releases_encoder_loads():
    encoder = shardload.Encoder.load(RELEASED / "v2-encoder.json")
    assert plain(encoder({"size": 2.5, "city": "Bern"})) == stored("v2-contents")["encoded"]


@pytest.mark.parametrize("name", releases.CONVERSIONS)
def test_a_source_has_the_values_that_it_had_and_is_known_by_its_old_fingerprint(name, tmp_path):
    sources, then = releases.sources_in(tmp_path), stored("v2-conversions")[name]
    known = {key: then.pop(key) for key in ("fingerprint", "sources")}
    assert releases.converted(name, sources) == then
    document = json.loads((path := tmp_path / "out" / "manifest.json").read_text())
    path.write_text(json.dumps({k: v for k, v in document.items() if k not in LATER} | known))
    source, options = releases.call(name, sources)
    for append in (False, True):
        assert convert(source, tmp_path / "out", append=append, **options).reused


def test_options_keep_their_order_since_fingerprints_hash_it():
    today = {form.NAME: [option.name for option in form.OPTIONS] for form in _formats()}
    today["JSON Lines"] = today["a JSON table"]
    for name, released in stored("v2-options").items():
        assert [option for option in today[name] if option in released] == released


@pytest.mark.parametrize("name", stored("v2-draws"))
def test_steps_draw_what_they_drew(name, tmp_path):
    found, expected = releases.drawn(name, tmp_path), stored("v2-draws")[name]
    assert flattened(found) == pytest.approx(flattened(expected), abs=0.01)


def test_converting_over_a_released_data_set_keeps_its_appended_rows(tmp_path):
    source = releases.sources_in(tmp_path) / "table.csv"
    out = shutil.copytree(RELEASED / "v2-grown.shards", tmp_path / "out")
    assert len(shardload.convert(source, out, target="label")) == 16
    os.utime(source)
    with pytest.raises(shardload.UsageError, match="appended rows"):
        shardload.convert(source, out, target="label")
    assert len(shardload.open(out)) == 16


def test_a_version_1_data_set_is_converted_once_more_to_the_same_values(tmp_path):
    source = releases.sources_in(tmp_path) / "table.csv"
    out = shutil.copytree(RELEASED / "v1-converted.shards", tmp_path / "out")
    state = shardload.DataLoader(shardload.open(out), 2).state_dict()
    assert [convert(source, out, target="label").reused for _ in range(2)] == [False, True]
    assert contents(out) == contents(RELEASED / "v1-converted.shards")
    shardload.DataLoader(shardload.open(out), 2).load_state_dict(state)


def test_a_version_1_data_set_knows_its_source_and_keeps_what_is_appended(tmp_path):
    sources = releases.sources_in(tmp_path)
    out = shutil.copytree(RELEASED / "v1-converted.shards", tmp_path / "out")
    for name, append, rows in [("table", True, 12), ("more", True, 16), ("table", False, 16)]:
        ds = shardload.convert(sources / f"{name}.csv", out, target="label", append=append)
        assert len(ds) == rows


def as_first_release(source, out):
    """Shards as that release left them: with its fingerprint, and no list of sources."""
    convert(source, out, target="label")
    inputs, options = resolve(source), options_from({"target": "label"})
    first, _ = fingerprints(format_of(inputs, options), inputs, options, 32_000_000)
    made = json.loads((out / "manifest.json").read_text())
    kept = {key: value for key, value in made.items() if key not in (*LATER, "sources")}
    (out / "manifest.json").write_text(json.dumps(kept | {"fingerprint": first}))
    return len(shardload.open(out))


@pytest.mark.parametrize("name", ["partitions", "table.csv"])
def test_a_version_1_data_set_never_gets_its_source_twice(name, tmp_path):
    source, out = releases.sources_in(tmp_path) / name, tmp_path / "out"
    rows = as_first_release(source, out)
    assert len(shardload.convert(source, out, target="label", append=True)) == rows
    for path in tmp_path.glob("sources/**/*.*"):
        os.utime(path)
    with pytest.raises(shardload.UsageError, match="would repeat rows"):
        shardload.convert(source, out, target="label", append=True)


def test_a_released_table_takes_rows_that_float32_rounds(tmp_path):
    for day in (1, 2):
        (tmp_path / f"{day}.csv").write_text(
            f"time,label\n{day << 30},0\n{day * 2**30 + day - 1},1\n"
        )
    as_first_release(tmp_path / "1.csv", out := tmp_path / "out")
    assert shardload.convert(tmp_path / "2.csv", out, append=True)[3][0] == 2.0**31
