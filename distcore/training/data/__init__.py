"""The order of the data, and the position that a job has reached in it."""
