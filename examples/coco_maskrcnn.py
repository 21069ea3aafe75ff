"""Train Mask R-CNN on COCO, giving each GPU whole images of about equal cost.

python examples/coco_maskrcnn.py coco/                        # DataParallel on all GPUs
torchrun --nproc-per-node 8 examples/coco_maskrcnn.py coco/   # DDP
"""

import argparse
import os
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from launch import launch
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torchvision.models.detection import MaskRCNN
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

import shardload
from shardload import transforms as T


def network(classes, backbone="resnet50", **options):
    layers = {"norm_layer": torch.nn.BatchNorm2d, "trainable_layers": 5}  # no pretrained weights
    features = resnet_fpn_backbone(backbone_name=backbone, weights=None, **layers)
    return MaskRCNN(features, classes, **options)


def step(model, optimizer, images, targets):
    loss = sum(model(images, targets).values())
    optimizer.zero_grad()
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 10)
    optimizer.step()
    return loss.detach()


def as_results(output, category_ids):
    """One image's detections in COCO's result format, which is small enough to gather."""
    boxes = torch.cat([output["boxes"][:, :2], output["boxes"][:, 2:] - output["boxes"][:, :2]], 1)
    masks = (output["masks"][:, 0] > 0.5).byte().cpu().numpy()
    return [
        {
            "category_id": category_ids[label],
            "score": score,
            "bbox": box,
            "segmentation": coco_mask.encode(np.asfortranarray(mask)),
        }
        for label, score, box, mask in zip(
            output["labels"].tolist(), output["scores"].tolist(), boxes.tolist(), masks, strict=True
        )
        if category_ids[label] is not None
    ]


def evaluate(predict, loader, annotations):
    """Box and mask AP on rank 0. `predict(images, targets)` gives an output for each image."""
    ds = loader.dataset
    mine = [as_results(output, ds.category_ids) for batch in loader for output in predict(*batch)]
    everyones = loader.gather(mine)  # in the data set's order, each image once
    if dist.is_initialized() and dist.get_rank():
        return None
    ids = ds.column("image_id").tolist()
    results = [{**r, "image_id": i} for i, some in zip(ids, everyones, strict=True) for r in some]
    truth, scores = COCO(annotations), {"bbox": 0.0, "segm": 0.0}
    truth.dataset.setdefault("info", {})  # pycocotools expects it
    for kind, unused in (("bbox", "segmentation"), ("segm", "bbox")) if results else ():
        found = truth.loadRes([{k: v for k, v in r.items() if k != unused} for r in results])
        evaluation = COCOeval(truth, found, kind)
        evaluation.params.imgIds = ids
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
        scores[kind] = float(evaluation.stats[0])
    return scores


def train(device, options):
    training = shardload.convert(options.root, options.out, split="train")
    validation = shardload.convert(options.root, options.out, split="val")
    torch.manual_seed(0)
    classes = len(training.fields["labels"].classes)
    sizes = {"min_size": options.size, "max_size": options.size * 5 // 3}
    model = network(classes, options.backbone, **sizes).to(device)
    if dist.is_initialized():
        model = torch.nn.parallel.DistributedDataParallel(model)
        devices, batch_size = device, options.batch_size
    else:
        model = shardload.DataParallel(model, options.gpus)
        devices = model.device_ids or [device]
        batch_size = options.batch_size * len(devices)
    augment = [T.RandomHorizontalFlip(), T.ToFloat()]
    loader = shardload.DataLoader(training, batch_size, True, device=devices, transform=augment)
    val_loader = shardload.DataLoader(validation, batch_size, device=devices, transform=T.ToFloat())

    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, weight_decay=1e-4)
    annotations = options.annotations or Path(options.root, "annotations/instances_val2017.json")
    for epoch in range(options.epochs):
        model.train()
        losses = [step(model, optimizer, images, targets) for images, targets in loader]
        model.eval()
        with torch.no_grad():
            scores = evaluate(lambda images, _: model(images), val_loader, annotations)
        if scores:
            print(
                f"epoch {epoch}: loss {torch.stack(losses).mean():.3f},"
                f" box AP {scores['bbox']:.3f}, mask AP {scores['segm']:.3f},"
                f" {loader.timing().waiting:.0%} of the time waiting for data",
                flush=True,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("root", help="holds annotations/, train2017/ and val2017/")
    parser.add_argument("--out", help="for the shards; by default beside the root")
    parser.add_argument("--annotations", help="the validation JSON, if it has another name")
    parser.add_argument("--gpus", type=int, nargs="+", help="for DataParallel; by default all")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--batch-size", type=int, default=4, help="for each GPU")
    parser.add_argument("--backbone", default="resnet50")
    parser.add_argument("--size", type=int, default=800, help="of the images' shorter side")
    options = parser.parse_args()
    if "RANK" in os.environ:
        launch(train, None, options)
    else:
        first = torch.device("cuda", (options.gpus or [0])[0])
        train(first if torch.cuda.is_available() else torch.device("cpu"), options)
