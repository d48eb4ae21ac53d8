"""Checksums of a save's files, which find accidental damage. They are no defence against tampering.

A checksum is the file's size, and then the CRC-32 of each block. Blocks let several threads check one large file.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from distcore.training.checkpoint.storage import Location

Bytes = bytes | bytearray | memoryview
_BLOCK_BYTES = 64 * 2**20
#: Small enough to stay in the processor's cache between being copied and being summed.
_PIECE_BYTES = 2**19
_THREADS = 4


class _Checksum:
    def __init__(self) -> None:
        self._size = 0
        self._crcs: list[int] = []

    def add(self, piece: memoryview) -> None:
        while piece:
            room = _BLOCK_BYTES - self._size % _BLOCK_BYTES
            if room == _BLOCK_BYTES:
                self._crcs.append(0)
            self._crcs[-1] = zlib.crc32(piece[:room], self._crcs[-1])
            self._size += min(room, len(piece))
            piece = piece[room:]

    def __str__(self) -> str:
        return " ".join([str(self._size), *(f"{crc:08x}" for crc in self._crcs)])


def write(file: Location, parts: Iterable[Bytes]) -> str:
    """Write a new file, and return its checksum."""
    checksum = _Checksum()
    with file.create() as stream:
        for part in parts:
            view = memoryview(part)
            for start in range(0, len(view), _PIECE_BYTES):
                piece = view[start : start + _PIECE_BYTES]
                checksum.add(piece)
                stream.write(piece)
    return str(checksum)


def of_local_file(file: Path) -> str:
    checksum = _Checksum()
    with open(file, "rb") as stream:
        while piece := stream.read(_PIECE_BYTES):
            checksum.add(memoryview(piece))
    return str(checksum)


def size_in(checksum: str) -> int:
    return int(checksum.partition(" ")[0])


def first_damage(folder: Location, expected: Mapping[str, str]) -> str | None:
    """What is wrong with the first of these files that does not match its checksum."""
    with ThreadPoolExecutor(_THREADS) as pool:
        for name, checksum in expected.items():
            file = folder / name
            crcs = [int(crc, 16) for crc in checksum.split()[1:]]
            try:
                is_same = file.size() == size_in(checksum)
                if is_same and len(crcs) > 1:
                    is_same = list(pool.map(_crc_of_block, [file] * len(crcs), range(len(crcs)))) == crcs
                elif is_same and crcs:
                    is_same = _crc_of_block(file, 0) == crcs[0]
            except (FileNotFoundError, NotADirectoryError):
                return f"{name} is missing"
            if not is_same:
                return f"{name} does not match its checksum"
    return None


def _crc_of_block(file: Location, number: int) -> int:
    crc = 0
    with file.open() as stream:
        stream.seek(number * _BLOCK_BYTES)
        for _ in range(_BLOCK_BYTES // _PIECE_BYTES):
            piece = stream.read(_PIECE_BYTES)
            if not piece:
                break
            crc = zlib.crc32(piece, crc)
    return crc
