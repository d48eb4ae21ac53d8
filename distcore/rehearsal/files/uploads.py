"""Stop a script before it changes a store whose client cannot be diverted."""

from __future__ import annotations

from types import ModuleType
from typing import Any, NoReturn

from distcore.errors import ConfigError
from distcore.findings import Finding
from distcore.rehearsal.patching import after_import

#: How the names of the S3 operations that change nothing begin.
_S3_READS = ("Get", "Head", "List", "Select", "CreateSession")
_HUB_WRITES = ("create_commit", "create_repo", "delete_repo", "preupload_lfs_files")


def refuse_uploads() -> None:
    after_import("botocore.client", _guard_s3)
    after_import("huggingface_hub.hf_api", _guard_hub)


def _guard_s3(module: ModuleType) -> None:
    call = module.BaseClient._make_api_call

    def call_unless_writing(client: Any, operation: str, parameters: dict[str, Any]) -> Any:
        if client.meta.service_model.service_name == "s3" and not operation.startswith(_S3_READS):
            _refuse(f"S3's {operation}", "write through fsspec, as in fsspec.open('s3://...', 'wb'), which is diverted")
        return call(client, operation, parameters)

    module.BaseClient._make_api_call = call_unless_writing


def _guard_hub(module: ModuleType) -> None:
    def refuse(*arguments: object, **keywords: object) -> NoReturn:
        _refuse("an upload to the Hugging Face Hub", "upload after the last step, or pass the flag that turns it off")

    for name in _HUB_WRITES:
        setattr(module.HfApi, name, refuse)
        setattr(module, name, refuse)  # the module's functions are methods that were bound as it was imported


def _refuse(what: str, fix: str) -> NoReturn:
    message = f"{what} would change your files for real, so it was not sent"
    raise ConfigError(Finding.error("needs-real-files", "", message, f"the job itself may be fine; {fix}"))
