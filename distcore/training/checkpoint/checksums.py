"""Checksums of a save's files, which find accidental damage. They are no defence against tampering."""

from __future__ import annotations

import os
import threading
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")
#: A file has one CRC-32 for each block of this size, so that threads can share a large file.
_BLOCK_BYTES = 64 * 2**20
_READ_BYTES = 2**20
_THREADS = 4


def checksum(file: Path) -> str:
    """The file's size, and the CRC-32 of each block."""
    size = file.stat().st_size
    blocks = in_threads([partial(_crc_of_block, file, start) for start in range(0, size, _BLOCK_BYTES)])
    return " ".join([str(size), *(f"{crc:08x}" for crc in blocks)])


def _crc_of_block(file: Path, start: int) -> int:
    crc = 0
    buffer = memoryview(bytearray(_READ_BYTES))
    with open(file, "rb") as stream:
        stream.seek(start)
        for _ in range(_BLOCK_BYTES // _READ_BYTES):
            crc = zlib.crc32(buffer[: stream.readinto(buffer)], crc)
    return crc


def flush_and_checksum(folder: Path, names: Iterable[str]) -> dict[str, str]:
    """Reading a file back from the page cache takes the time that the disk needs to write it anyway."""
    sums = {}
    for name in names:
        tasks: list[Callable[[], object]] = [partial(checksum, folder / name), partial(flush, folder / name)]
        sums[name] = str(in_threads(tasks)[0])
    return sums


def first_damage(folder: Path, expected: Mapping[str, str]) -> str | None:
    for name, stored in expected.items():
        try:
            if checksum(folder / name) != stored:
                return f"{name} does not match its checksum"
        except FileNotFoundError:
            return f"{name} is missing"
    return None


def divide_files(sizes: Mapping[str, int], rank: int, ranks: int) -> list[str]:
    """This rank's share of some files, about as large as any other rank's."""
    return sorted(sizes, key=lambda name: (-sizes[name], name))[rank::ranks]


def flush(*paths: Path) -> None:
    """Wait until these files or folders are on the disk."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError:
            if not path.is_dir():  # some network file systems cannot flush a folder
                raise
        finally:
            os.close(descriptor)


def in_threads(tasks: Sequence[Callable[[], T]]) -> list[T]:
    """A ThreadPoolExecutor refuses work once the script has ended, when a background save may still be running."""
    results: dict[int, T] = {}
    errors: list[Exception] = []

    def work(first: int) -> None:
        try:
            for index in range(first, len(tasks), _THREADS):
                results[index] = tasks[index]()
        except Exception as error:
            errors.append(error)

    threads = []
    for first in range(1, min(_THREADS, len(tasks))):
        thread = threading.Thread(target=work, args=(first,))
        try:
            thread.start()
            threads.append(thread)
        except RuntimeError:  # Python 3.12 starts no thread by then either
            work(first)
    work(0)
    for thread in threads:
        thread.join()
    if errors:
        raise errors[0]
    return [results[index] for index in range(len(tasks))]
