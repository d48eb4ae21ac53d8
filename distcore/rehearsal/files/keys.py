"""The objects that a script has written to a remote store, or deleted from it, kept in a local folder."""

from __future__ import annotations

import hashlib
from pathlib import Path


class ChangedKeys:
    """Each changed key has a file that holds its name. Unless the key is deleted, its content lies beside that."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def content(self, key: str) -> Path:
        """It exists if the key has been written."""
        return self.folder / hashlib.sha256(key.encode()).hexdigest()  # a key may be longer than a file's name

    def for_writing(self, key: str) -> Path:
        self.folder.mkdir(parents=True, exist_ok=True)
        name = self.content(key).with_suffix(".key")
        if not name.exists():
            name.write_text(key, encoding="utf-8")
        return self.content(key)

    def delete(self, key: str) -> None:
        self.for_writing(key).unlink(missing_ok=True)

    def is_deleted(self, key: str) -> bool:
        return self.content(key).with_suffix(".key").exists() and not self.content(key).exists()

    def written(self) -> list[str]:
        return [key for key in self._all() if self.content(key).exists()]

    def deleted(self) -> list[str]:
        return [key for key in self._all() if self.is_deleted(key)]

    def _all(self) -> list[str]:
        return sorted(name.read_text(encoding="utf-8") for name in self.folder.glob("*.key"))
