"""Under torchrun: train and resume with Accelerate, and write down what each rank saw."""

import json
import sys
from pathlib import Path

import torch
from accelerate import Accelerator

import shardload

folder = Path(sys.argv[1])
accelerator = Accelerator(cpu=True)
loader = shardload.DataLoader(shardload.open(folder / "53.shards"), 4, shuffle=True, device="cpu")
model = torch.nn.Linear(5, 1)
model, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters()), loader)
accelerator.register_for_checkpointing(loader)


def epoch(save_at=None):
    batches = []
    for x, y in loader:
        accelerator.backward(model(x).square().mean())
        optimizer.step()
        batches.append(y.tolist())
        if len(batches) == save_at:
            accelerator.save_state(folder / "state")
    return batches


seen = [epoch(), epoch(save_at=3)]
accelerator.wait_for_everyone()
accelerator.load_state(folder / "state")
seen.append(epoch())
(folder / f"{accelerator.process_index}.json").write_text(json.dumps(seen))
accelerator.end_training()
