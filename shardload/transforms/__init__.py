"""Transforms that mean what they would for one sample, and run on whole batches on the device."""

from shardload.transforms._standardize import Standardize

__all__ = ["Standardize"]
