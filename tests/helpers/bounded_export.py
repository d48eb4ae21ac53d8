"""Run ``distcore checkpoint export`` in this process, and watch the memory of Python and NumPy."""

import tracemalloc

from distcore.cli import checkpoint


def export(folder, file, most_bytes):
    tracemalloc.start()
    try:
        checkpoint.export.callback(None, str(folder), str(file))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < most_bytes < file.stat().st_size * 0.6
    return file
