"""Transforms that mean what they would for one sample, and run on whole batches on the device."""

from shardload.transforms._geometry import (
    CenterCrop,
    RandomCrop,
    RandomHorizontalFlip,
    RandomResizedCrop,
    Resize,
)
from shardload.transforms._standardize import Standardize
from shardload.transforms._values import Normalize, ToFloat

__all__ = [
    "CenterCrop",
    "Normalize",
    "RandomCrop",
    "RandomHorizontalFlip",
    "RandomResizedCrop",
    "Resize",
    "Standardize",
    "ToFloat",
]
