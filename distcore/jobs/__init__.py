"""Submitting jobs: snapshots of their code, and the records through which they are found again."""
