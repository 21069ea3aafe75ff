"""Under `accelerate launch`."""

from collections import defaultdict

import torch
from accelerate import Accelerator, skip_first_batches
from accelerate.data_loader import prepare_data_loader
from with_any_framework import (
    ACCUMULATED,
    DS,
    EPOCHS,
    FOLDER,
    complaints,
    doubled,
    layer,
    loaders,
    report,
    weights,
)

from shardload import DataLoader
from shardload.integrations.accelerate import prepare


def start():
    accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=ACCUMULATED), layer()
    return accelerator, *accelerator.prepare(model, torch.optim.SGD(model.parameters(), 1))


def epoch(accelerator, model, optimizer, loader, save_at=None):
    batches = []
    for x, y in loader:
        with accelerator.accumulate(model):
            accelerator.backward(model(x).mean())
            optimizer.step()
            optimizer.zero_grad()
        batches.append(y.tolist())
        if len(batches) == save_at:
            accelerator.save_state(FOLDER / "state")
            accelerator.wait_for_everyone()
    return batches


def for_metrics(accelerator, loader):
    return torch.cat([accelerator.gather_for_metrics(x[:, 0]) for x, _ in loader]).tolist()


def run(resume=False):
    (accelerator, model, optimizer), (training, validation) = start(), loaders()
    training = prepare(accelerator, training)
    if resume:
        accelerator.load_state(FOLDER / "state")
    notes = {"batches": defaultdict(list), "weights": []}
    for number in range(training.state_dict()["epoch"], EPOCHS):
        save_at = 3 if number == 1 and not resume else None
        notes["batches"][number] = epoch(accelerator, model, optimizer, training, save_at)
        notes["weights"].append(weights(model))
    notes["validation"] = validation.gather(torch.cat([x[:, 0] for x, _ in validation])).tolist()
    return notes


found = {"unbroken": run(), "resumed": run(resume=True)}
accelerator, model, optimizer = start()
singly = DataLoader(DS.subset(range(21)), 1, transform=doubled)
found["for metrics"] = [
    for_metrics(accelerator, prepare(accelerator, loaders()[1], for_metrics=True)),
    for_metrics(accelerator, prepare(accelerator, singly)),
]
found["as torch's"] = []
for kind in (DataLoader, torch.utils.data.DataLoader):
    even, uneven = (accelerator.prepare(kind(DS.subset(range(n)), 4)) for n in (20, 21))
    objects = [y for _, ys in uneven for y in accelerator.gather_for_metrics(ys.tolist())]
    found["as torch's"].append([for_metrics(accelerator, even), objects, even.total_batch_size])
with complaints(found, "uneven"):
    for_metrics(accelerator, accelerator.prepare(loaders()[1]))
direct = accelerator.prepare_data_loader(loaders()[1])
found["direct"] = direct.gather(torch.cat([x[:, 0] for x, _ in direct])).tolist()
found["means"] = [len(accelerator.gather(x.mean())) for x, _ in direct]
accelerator.save_state(FOLDER / "with the loader")
with complaints(found, "rebuilt"):
    prepare_data_loader(DataLoader(DS, 4))

sampled = prepare(accelerator, DataLoader(DS, 4, sampler=torch.utils.data.DistributedSampler(DS)))
found["sampled"] = [len(epoch(accelerator, model, optimizer, sampled)), accelerator.sync_gradients]

accelerator, model, optimizer = start()
accelerator.register_for_checkpointing(plain := accelerator.prepare(DataLoader(DS, 4, True)))
whole = epoch(accelerator, model, optimizer, plain, save_at=3)
found["synced"] = accelerator.sync_gradients
tensors = accelerator.prepare(DataLoader(torch.utils.data.TensorDataset(*DS[:]), 4, True))
found["tensors"] = {"batches": {0: epoch(accelerator, model, optimizer, tensors)}}
with complaints(found, "weighted"):
    accelerator.prepare(DataLoader(DS, 4, sampler=torch.utils.data.RandomSampler(DS)))
accelerator.load_state(FOLDER / "state")
with complaints(found, "skipped twice"):
    skip_first_batches(plain, 3)
found["registered"] = [whole[3:], epoch(accelerator, model, optimizer, plain)]
seed = plain.state_dict()["seed"]
found["skipped"] = [
    whole[3:],
    [y.tolist() for _, y in skip_first_batches(DataLoader(DS, 4, True, seed=seed), 3)],
]
for name, loader in {
    "transform": loaders()[0],
    "batch_transform": DataLoader(DS, 4, batch_transform=list),
    "as_dict": DataLoader(DS, 4, as_dict=True),
    "prepare": prepare(accelerator, DataLoader(DS, 4)),
}.items():
    with complaints(found, name):
        accelerator.skip_first_batches(loader, 3)
accelerator.dataloader_config.split_batches = True
with complaints(found, "split"):
    prepare(accelerator, DataLoader(DS, 4))
report(found)
accelerator.end_training()
