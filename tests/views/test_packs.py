import pickle
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import DEVICES
from support.documents import chat_lengths, documents, stored, unpacked

import shardload
from shardload import DataLoader, UsageError, collate
from shardload._order.packing import packed
from shardload._views.adapter import source_of

SAMPLES = documents([0, 64, *chat_lengths(200, 64)])


@pytest.fixture(scope="module")
def ds(tmp_path_factory):
    return stored(SAMPLES, tmp_path_factory.mktemp("documents"))


def as_packed(samples, size=10**6):
    return sorted(
        (x["input_ids"][at : at + size], [-100, *x["labels"][at + 1 : at + size]])
        for x in samples
        for at in range(0, len(x["labels"]), size)
    )


def contents(batches):
    packs = (
        dict(zip(x, row, strict=True)) for x in batches for row in zip(*x.values(), strict=True)
    )
    return sorted(document for pack in packs for document in unpacked(pack))


def one_by_one(lengths, size):
    """Best fit as a textbook has it."""
    loads = []
    for length in sorted(filter(None, lengths), reverse=True):
        fitting = [n for n, load in enumerate(loads) if load + length <= size]
        if fitting:
            loads[max(fitting, key=loads.__getitem__)] += length
        else:
            loads.append(length)
    return sorted(loads)


@given(
    st.lists(st.integers(0, 40), max_size=80), st.sampled_from([1, 7, 40, 255, 256]), st.booleans()
)
def test_every_token_is_in_one_pack_and_the_fit_is_the_best_fit(lengths, size, split):
    plan = packed(np.array(lengths, np.int64), size, split)
    starts = np.zeros(len(plan.lengths), int) if plan.starts is None else plan.starts
    spans = zip(plan.documents.tolist(), starts.tolist(), plan.lengths.tolist(), strict=True)
    tokens = sorted((doc, at + n) for doc, at, length in spans for n in range(length))
    kept = lengths if split else [min(length, size) for length in lengths]
    assert tokens == [(doc, n) for doc, length in enumerate(kept) for n in range(length)]
    loads = np.diff(np.r_[0, plan.lengths.cumsum(dtype=int)][plan.edges])
    assert sorted(loads) == one_by_one(plan.lengths.tolist(), size)


@pytest.mark.parametrize("size", [512, 4096])
def test_chat_fills_the_packs_and_planning_takes_little_memory(size):
    lengths = chat_lengths(1_000_000, size).astype(np.int64)
    tracemalloc.start()
    plan = packed(lengths, size, False)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert lengths.sum() > 0.99 * size * (len(plan.edges) - 1)
    assert peak < 35 * len(lengths)
    few = packed(lengths[:2000], size, False)
    assert lengths[:2000].sum() > 0.99 * size * (len(few.edges) - 1)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("size", "overlong"), [(64, "refuse"), (10, "split"), (10, "cut")])
def test_packs_hold_each_document_once(ds, device, size, overlong):
    packs = pickle.loads(pickle.dumps(ds.pack(size, overlong=overlong)))
    batches = list(DataLoader(packs, 7, shuffle=True, device=device))
    assert list(batches[0]) == ["input_ids", "labels", "position_ids"]
    kinds = {(x.device.type, x.dtype, x.shape) for x in batches[0].values()}
    assert kinds == {(device, torch.int64, (7, size))}
    kept = SAMPLES if overlong == "split" else [{k: x[k][:size] for k in x} for x in SAMPLES]
    on_host = [{name: values.cpu() for name, values in batch.items()} for batch in batches]
    assert contents(on_host) == as_packed(kept, size)
    assert contents(torch.utils.data.DataLoader(packs, 5)) == as_packed(kept, size)


@pytest.mark.parametrize("device", DEVICES)
def test_views_of_narrow_tokens_with_added_fields_are_packed_and_mixed(tmp_path, device):
    ids = [np.uint16(sample["input_ids"]) + 40_000 for sample in SAMPLES]
    rows = [
        {"input_ids": x, "weights": np.stack([x % 5, x % 3], 1).astype("f2"), "n": 1} for x in ids
    ]
    a, b = stored(rows[:90], tmp_path / "a"), stored(rows[90:], tmp_path / "b")
    both = (b + a).subset(np.arange(len(ids))[::-1])
    packs = both.with_fields(labels=both.select("input_ids")).pack(80, {"weights": -1})
    expected = as_packed({"input_ids": x.tolist(), "labels": x.tolist()} for x in ids)
    halves = packs.random_split([0.5, 0.5])
    mixture = shardload.mix(halves, [*map(len, halves)])
    batches = [{k: v.cpu() for k, v in x.items()} for x in DataLoader(mixture, 6, device=device)]
    assert contents(batches) == expected and "n" not in batches[0]
    for batch in batches:
        tokens = batch["input_ids"]
        assert batch["weights"][..., 1].equal(torch.where(tokens > 0, tokens % 3, -1).half())
    assert packs[:0]["labels"].shape == (0, 80)


def test_long_documents_that_are_stored_as_codes_are_split(tmp_path):
    books = [np.arange(length) % 997 * 7 for length in (400_000, 1, 900_000)]
    packs = shardload.convert([{"ids": x} for x in books], tmp_path).pack(1000, -1, "split")
    assert source_of(packs).leaves()[0].reader.coded_rows
    found = packs[:]
    whole = (found["ids"] >= 0).all(1)
    assert whole.sum() == 1300 == len(packs) - 1
    assert found["ids"][whole].flatten().tolist() == [*books[0], *books[2]]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("labels", [True, False])
def test_flat_gives_what_hugging_faces_collator_does(ds, device, labels):
    transformers = pytest.importorskip("transformers")
    theirs = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    names = ["input_ids", "attention_mask", "labels"][: 2 + labels]
    loader = DataLoader(ds.select(*names), 50, collate_fn=collate.flat, device=device)
    for start, batch in zip(range(0, 250, 50), loader, strict=True):
        samples = [{name: x[name] for name in names} for x in SAMPLES[start : start + 50]]
        expected = theirs([sample for sample in samples if sample["input_ids"]])
        assert batch["cu_seq_lens_q"].device.type == batch["labels"].device.type == device
        torch.testing.assert_close(on_host(batch), expected)
        torch.testing.assert_close(collate.flat(samples), expected)


@pytest.mark.parametrize(
    "masks", [[[1, 0], [1, 1], [1, 1, 1]], [[0, 1], [1, 1], [1, 1]], [[1.0, 0.0], [1.0]]]
)
def test_samples_that_a_tokenizer_has_padded_are_refused(tmp_path, masks):
    samples = [{"input_ids": [7 * x for x in mask], "attention_mask": mask} for mask in masks]
    padded = stored(samples, tmp_path)
    for view in (padded, padded + padded, shardload.mix([padded, padded], [1, 1], 99)):
        with pytest.raises(UsageError, match="padding=False"):
            list(DataLoader(view, 2, collate_fn=collate.flat))
    with pytest.raises(UsageError, match="padding=False"):
        collate.flat(samples)
    with pytest.raises(UsageError, match="padding=False"):
        padded.pack(8)


def test_padding_is_found_in_any_sample_that_is_used(tmp_path):
    masks = [[1] * (1 + n % 3) + [int(n != 1001)] for n in range(2000)]
    ds = stored([{"input_ids": mask, "attention_mask": mask} for mask in masks], tmp_path)
    added = ds.select("input_ids").with_fields(attention_mask=ds.select("attention_mask"))
    for use in (lambda x: x.pack(8), lambda x: list(DataLoader(x, 99, collate_fn=collate.flat))):
        for view in (ds, ds.subset(slice(1000)) + ds, added):
            with pytest.raises(UsageError, match="padding=False"):
                use(view)
        assert len(use(ds.subset(slice(0, None, 2))))


@pytest.mark.parametrize("mask", [None, "all", torch.zeros(2), torch.ones(2, 2).long().tril()])
def test_other_kinds_of_mask_are_not_taken_for_padding(mask):
    batch = collate.flat([{"input_ids": [7, 8], "attention_mask": mask}])
    assert batch["input_ids"].tolist() == [[7, 8]]


def on_host(batch):
    return {name: x.cpu() if torch.is_tensor(x) else x for name, x in batch.items()}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("options", [{}, {"transform": torch.clone}])
def test_flat_packs_have_the_bounds_of_their_documents(ds, device, options):
    packs = ds.pack(70)
    loader = DataLoader(packs, 3, collate_fn=collate.flat, device=device, **options)
    for start, batch in zip(range(0, len(packs), 3), loader, strict=True):
        assert batch["cu_seq_lens_k"].device.type == device
        expected = {name: x.view(1, -1) for name, x in packs[start : start + 3].items()}
        positions = expected["position_ids"][0].tolist()
        bounds = [n for n, position in enumerate([*positions, 0]) if not position]
        for side in "qk":
            expected[f"cu_seq_lens_{side}"] = torch.tensor(bounds, dtype=torch.int32)
            expected[f"max_length_{side}"] = max(positions) + 1
        torch.testing.assert_close(on_host(batch), expected)
        samples = [packs[n] for n in range(len(packs))[start : start + 3]]
        torch.testing.assert_close(collate.flat(samples), expected)
        assert type(batch["max_length_q"]) is int


def test_what_would_go_wrong_is_refused(ds, tmp_path):
    unlike = stored([{"a": [1, 2], "b": [1, 2]}, {"a": [1], "b": [1, 2, 3]}], tmp_path / "unlike")
    packs, state = ds.pack(64), DataLoader(ds.pack(65), 2).state_dict()
    for call, message in [
        (lambda: ds.pack(63), "Sample 1 has 64 tokens.*overlong"),
        (lambda: ds.pack(64, 0.5), "cannot hold 0.5"),
        (lambda: ds.pack(64, {"ids": 1}), "field 'ids'"),
        (lambda: unlike.pack(9), "'a' and 'b' differ in length in sample 1"),
        (lambda: packs.pack(128), "needs a field of lists"),
        (lambda: packs.lengths(), "before pack"),
        (lambda: packs.indices, "packs have several rows"),
        (lambda: DataLoader(packs, 2).load_state_dict(state), "other data"),
        (lambda: DataLoader(packs, 2, collate_fn=collate.Padded(mask=True)), "attend"),
        (
            lambda: list(DataLoader(packs, 2, collate_fn=collate.flat, device=["cpu"] * 2)),
            "one row",
        ),
        (lambda: DataLoader(packs.select("labels"), collate_fn=collate.flat), "position_ids"),
        (lambda: collate.flat([(torch.ones(2),)]), "as_dict"),
    ]:
        with pytest.raises(UsageError, match=message):
            call()


def test_a_split_of_packs_that_share_a_sample_is_refused(tmp_path):
    ds = stored(documents([5, 6, 1]), tmp_path)
    for packs in ((ds + ds.subset([2])).pack(6), ds.subset([1, 2]).pack(4, overlong="split")):
        with pytest.raises(UsageError, match="Split first, and then pack"):
            packs.random_split([1] * len(packs))
