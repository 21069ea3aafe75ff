"""COCO: photos and the JSON that annotates them, official or from a labelling tool."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from shardload._sources.coco.layout import annotation_files, holds_coco, is_json
from shardload._sources.options import Options
from shardload._sources.picture_files import pictures_in
from shardload._sources.protocol import Input, Job, Plan

NAME = "COCO"
OPTIONS = frozenset({"images", "annotations", "skip_bad"})


def recognises(source: Input, options: Options) -> bool:
    return source.arrays is None and (holds_coco(source.path) or is_json(source.path))


def files(inputs: Sequence[Input], options: Options) -> Iterable[Path]:
    for file in annotation_files(inputs, options):
        yield file.path
        if file.photos:
            yield from pictures_in(file.photos)


def plan(job: Job) -> Plan:
    from shardload._sources.coco import planning  # imports Pillow and pycocotools

    return planning.plan(job)
