"""Train a small network on CIFAR, with the augmentation done on the GPU a batch at a time.

python examples/cifar.py cifar-10-python.tar.gz
torchrun --nproc-per-node 4 examples/cifar.py cifar-10-python.tar.gz
"""

import argparse
import os

import torch
import torch.distributed as dist
from launch import launch
from torch import nn

import shardload
from shardload import transforms as T


def network(classes=10, width=64):
    layers, channels = [], 3
    for wider in (width, 2 * width, 4 * width):
        for source in (channels, wider):
            layers += nn.Conv2d(source, wider, 3, padding=1), nn.BatchNorm2d(wider), nn.ReLU()
        layers.append(nn.MaxPool2d(2))
        channels = wider
    return nn.Sequential(
        *layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, classes)
    )


def step(model, optimizer, images, labels):
    loss = nn.functional.cross_entropy(model(images), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.detach()


def train(device, options):
    training = shardload.convert(options.source, options.out, split="train")
    test = shardload.convert(options.source, options.out, split="test")
    stats = training.stats("image")
    normalize = T.Normalize(stats.mean / 255, stats.std / 255)
    augment = [T.RandomCrop(32, padding=4), T.RandomHorizontalFlip(), normalize]
    torch.manual_seed(0)
    loader = shardload.DataLoader(training, options.batch_size, shuffle=True, transform=augment)
    test_loader = shardload.DataLoader(test, options.batch_size, transform=normalize)

    model = network(len(training.fields["label"].classes), options.width).to(device)
    if dist.is_initialized():
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), 0.005)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, options.epochs)
    for epoch in range(options.epochs):
        model.train()
        losses = [step(model, optimizer, images, labels) for images, labels in loader]
        schedule.step()
        model.eval()
        with torch.no_grad():
            right = torch.cat([model(images).argmax(1) == labels for images, labels in test_loader])
        accuracy = test_loader.gather(right).float().mean()  # each image counts once
        if not dist.is_initialized() or dist.get_rank() == 0:
            loss = torch.stack(losses).mean()
            print(
                f"epoch {epoch} on {device}: loss {loss:.3f}, accuracy {accuracy:.3f}", flush=True
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("source", help="CIFAR-10 or CIFAR-100: the archive or its folder")
    parser.add_argument("--out", help="for the shards; by default beside the source")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--width", type=int, default=64, help="channels of the first layer")
    options = parser.parse_args()
    if "RANK" in os.environ:
        launch(train, None, options)
    else:
        train(torch.device("cuda" if torch.cuda.is_available() else "cpu"), options)
