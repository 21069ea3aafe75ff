"""Lightning in one process, after `estimated_stepping_batches` has set its loaders up early."""

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from support.numbered import flat, numbered

import shardload
from shardload.integrations.fabric import Fabric

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore", "error::shardload.ShardloadWarning"),
]


class Model(lightning.LightningModule):
    def __init__(self, estimates):
        super().__init__()
        self.layer, self.estimates, self.seen = torch.nn.Linear(5, 1), estimates, []

    def training_step(self, batches, number):
        self.seen.append([y.tolist() for _, y in batches])
        return self.layer(batches[0][0]).mean()

    def configure_optimizers(self):
        if self.estimates:
            assert self.trainer.estimated_stepping_batches
        return torch.optim.SGD(self.parameters(), 0.01)


def trainer(epochs, *callbacks, **options):
    return lightning.Trainer(
        accelerator="cpu",
        max_epochs=epochs,
        logger=False,
        callbacks=list(callbacks),
        enable_checkpointing=bool(callbacks),
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )


def each_step(folder):
    return ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1)


@pytest.mark.parametrize("estimates", [False, True])
@pytest.mark.parametrize("limit", [None, 3])
def test_a_resume_goes_on_with_each_loaders_own_order(tmp_path, estimates, limit):
    sets = [numbered(tmp_path, rows)[0] for rows in (20, 19)]

    def fit(*callbacks, **options):
        model = Model(estimates)
        loaders = [shardload.DataLoader(ds, 4, True) for ds in sets]
        trainer(3, *callbacks, limit_train_batches=limit).fit(model, loaders, **options)
        return model.seen

    unbroken = fit(each_step(tmp_path))
    for step in (2, 3, 5, 7):
        assert fit(ckpt_path=tmp_path / f"step={step}.ckpt") == unbroken[step:], step


@pytest.mark.parametrize("estimates", [False, True])
@pytest.mark.parametrize(("before", "after", "added"), [(4, 8, 0), (8, 3, 0), (8, 8, 16)])
def test_a_resume_with_another_batch_size_or_more_rows(tmp_path, estimates, before, after, added):
    def rows(first, count):
        return {"x": torch.ones(count, 5), "y": torch.arange(first, first + count)}

    def fit(ds, batch_size, *callbacks, **options):
        model = Model(estimates)
        trainer(2, *callbacks).fit(model, [shardload.DataLoader(ds, batch_size, True)], **options)
        return [rows for (rows,) in model.seen]

    ds = shardload.convert(rows(0, 24), tmp_path / "ds")
    unbroken = fit(ds, before, each_step(tmp_path))
    if added:
        ds = shardload.convert(rows(24, added), tmp_path / "ds", append=True)
    for step in range(1, 24 // before + 1):
        seen = flat(unbroken[:step] + fit(ds, after, ckpt_path=tmp_path / f"step={step}.ckpt"))
        assert [sorted(seen[:24]), sorted(seen[24:])] == [[*range(24)], [*range(len(ds))]], step


def test_overfit_batches_is_refused_with_a_remedy(tmp_path):
    loader = shardload.DataLoader(numbered(tmp_path, 8)[0], 2, shuffle=True)
    with pytest.raises(shardload.UsageError, match="limit_train_batches"):
        trainer(1, overfit_batches=2).fit(Model(False), [loader])


class Stream(torch.utils.data.IterableDataset):
    epoch = 0

    def __iter__(self):
        return iter([self.epoch])

    def set_epoch(self, epoch):
        self.epoch = epoch


def test_under_fabric_a_sampler_or_stream_goes_on_to_the_next_epoch():
    sampler = torch.utils.data.DistributedSampler(range(20), 1, 0)
    fabric, kinds = Fabric(accelerator="cpu"), (torch.utils.data.DataLoader, shardload.DataLoader)
    theirs, ours = (fabric.setup_dataloaders(x(range(20), 20, sampler=sampler)) for x in kinds)
    orders = [batch.tolist() for _ in range(3) for batch in ours]
    assert orders == [batch.tolist() for _ in range(3) for batch in theirs]
    stream = fabric.setup_dataloaders(shardload.DataLoader(Stream()))
    stream.set_epoch(4)
    assert [int(batch) for _ in range(2) for batch in stream] == [4, 5]


def test_a_loader_that_is_cycled_or_fitted_again_repeats_no_pass(tmp_path):
    short, long = (shardload.DataLoader(numbered(tmp_path, n)[0], 10, True) for n in (20, 60))
    model = Model(False)
    for _ in range(2):
        trainer(3).fit(model, [short, long])
    assert len({tuple(batches[0]) for batches in model.seen}) == len(model.seen) == 36


def test_a_pass_that_an_epoch_cuts_off_is_not_begun_again(tmp_path):
    loader, model = shardload.DataLoader(numbered(tmp_path, 60)[0], 10, True), Model(False)
    for _ in range(2):
        trainer(3, limit_train_batches=3).fit(model, [loader])
    assert len({tuple(batches[0]) for batches in model.seen}) == len(model.seen) == 18


class Validated(Model):
    def validation_step(self, batch, number):
        pass


@pytest.mark.parametrize("estimates", [False, True])
@pytest.mark.parametrize(("rows", "validates"), [(4, False), (8, True), (12, False), (12, True)])
def test_a_cycled_loader_resumes_in_its_own_epoch(tmp_path, estimates, rows, validates):
    reloads = {"reload_dataloaders_every_n_epochs": int(rows == 12 and not validates)}
    sets = [numbered(tmp_path, count)[0] for count in (rows, 20)]

    def fit(*callbacks, **options):
        model, loaders = Validated(estimates), [shardload.DataLoader(ds, 4, True) for ds in sets]
        validation = shardload.DataLoader(sets[0], 4) if validates else None
        trainer(3, *callbacks, **reloads).fit(model, loaders, validation, **options)
        return model.seen

    unbroken = fit(each_step(tmp_path), ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1))
    places = {f"step={step}": step for step in range(1, 12)} | {"epoch=0": 5, "epoch=1": 10}
    resumed = {name: fit(ckpt_path=tmp_path / f"{name}.ckpt") for name in places}
    assert not [name for name, done in places.items() if resumed[name] != unbroken[done:]]
