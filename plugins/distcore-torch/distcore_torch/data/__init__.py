"""Data loaders and random generators."""
