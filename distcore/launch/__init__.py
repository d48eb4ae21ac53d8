"""A list of processes in, an exit code out."""
