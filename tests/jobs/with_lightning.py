"""Under torchrun: fit, validate and resume with Lightning, and write down what each rank saw."""

import json
import os
import sys
from collections import defaultdict
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import shardload

folder = Path(sys.argv[1])
ds = shardload.open(folder / "53.shards")
seen = defaultdict(lambda: defaultdict(list))


class Model(lightning.LightningModule):
    def __init__(self, run):
        super().__init__()
        self.layer, self.run = torch.nn.Linear(5, 1), run

    def training_step(self, batch, number):
        seen[self.run][self.current_epoch].append(batch[1].tolist())
        return self.layer(batch[0]).square().mean()

    def validation_step(self, batch, number):
        if not self.trainer.sanity_checking:
            seen[f"{self.run} validation"][self.current_epoch].append(batch[1].tolist())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def trainer(*callbacks):
    return lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        max_epochs=3,
        logger=False,
        callbacks=list(callbacks),
        enable_checkpointing=bool(callbacks),
        enable_progress_bar=False,
        enable_model_summary=False,
    )


def loaders():
    training = shardload.DataLoader(ds, 4, shuffle=True, device="cpu")
    return training, shardload.DataLoader(ds.subset(range(21)), 4, device="cpu")


each_step = ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1)
each_epoch = ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
trainer(each_step, each_epoch).fit(Model("fit"), *loaders())
trainer().validate(Model("validate"), loaders()[1], verbose=False)
for name in ("step=1", "step=6", "step=7", "step=10", "epoch=0"):
    trainer().fit(Model(name), *loaders(), ckpt_path=folder / f"{name}.ckpt")
sampler = torch.utils.data.DistributedSampler(ds)
foreign = shardload.DataLoader(ds, 4, sampler=sampler, device="cpu")
trainer(ModelCheckpoint(folder / "foreign")).fit(Model("foreign"), foreign)
(folder / f"{os.environ['RANK']}.json").write_text(json.dumps(seen))
