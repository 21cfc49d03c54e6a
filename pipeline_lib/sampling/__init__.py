"""Buckets, the order of batches, and their statistics. Needs no torch."""

from pipeline_lib.sampling.sampler import BucketBatchSampler

__all__ = ["BucketBatchSampler"]
