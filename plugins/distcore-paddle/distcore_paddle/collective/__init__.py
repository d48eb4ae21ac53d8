"""Collective training: data, sharding, pipeline, tensor and context parallelism."""
