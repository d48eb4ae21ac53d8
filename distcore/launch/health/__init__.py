"""Notice that a job has stalled or has a slow rank, say which rank it is, and account for the job's time."""
