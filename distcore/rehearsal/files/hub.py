"""Stop a script before it changes a repository on the Hugging Face Hub, which cannot be diverted."""

from __future__ import annotations

from types import ModuleType
from typing import NoReturn

from distcore.errors import ConfigError
from distcore.findings import Finding

_WRITING = ("create_commit", "create_repo", "delete_repo", "preupload_lfs_files")


def refuse_uploads(hf_api: ModuleType) -> None:
    for name in _WRITING:
        setattr(hf_api.HfApi, name, _refuse)
        setattr(hf_api, name, _refuse)  # the module's functions are methods that were bound as it was imported


def _refuse(*arguments: object, **keywords: object) -> NoReturn:
    message = "an upload to the Hugging Face Hub would change your files for real, so it was not sent"
    hint = "the job itself may be fine; upload after the last step, or pass the argument that turns it off"
    raise ConfigError(Finding.error("needs-real-files", "", message, hint))
