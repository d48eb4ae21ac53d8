"""What the user wrote: the config's sections, its secrets and its scalar values."""

# Released checkpoints hold pickles that look for these two classes here.
from distcore.config.job import Config, Resources

__all__ = ["Config", "Resources"]
