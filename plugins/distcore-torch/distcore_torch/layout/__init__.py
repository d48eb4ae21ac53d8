"""Placing a model on the ranks: sharding, splitting, pipelines and compiling."""
