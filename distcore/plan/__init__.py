"""The job with every ``auto`` worked out."""

# Released checkpoints hold pickles that look for this class here.
from distcore.plan.resolved import Plan

__all__ = ["Plan"]
