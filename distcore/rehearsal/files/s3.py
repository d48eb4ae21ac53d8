"""Divert what is written to S3 through boto3. The changes are those that fsspec's ``s3://`` sees too."""

from __future__ import annotations

import io
import shutil
import uuid
from collections.abc import Callable
from datetime import datetime, timezone
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from distcore.errors import ConfigError
from distcore.findings import Finding
from distcore.rehearsal.files.keys import ChangedKeys

Message = dict[str, Any]
#: How the names of the operations that change nothing begin.
_READING = ("Get", "Head", "List", "Select", "CreateSession")
_SUCCESS: Message = {"ResponseMetadata": {"HTTPStatusCode": 200}}


def divert(changes: ChangedKeys, client_module: ModuleType) -> None:
    send = client_module.BaseClient._make_api_call

    def answer_or_send(client: Any, operation: str, request: Message) -> Any:
        if client.meta.service_model.service_name != "s3":
            return send(client, operation, request)
        return _Operations(changes, client, partial(send, client)).answer(operation, request)

    client_module.BaseClient._make_api_call = answer_or_send


def refuse_asynchronous_writes(client_module: ModuleType) -> None:
    """fsspec's own use of aiobotocore only reads, since its writes are diverted before they get there."""
    send = client_module.AioBaseClient._make_api_call

    def send_if_reading(client: Any, operation: str, request: Message) -> Any:
        if client.meta.service_model.service_name == "s3":
            _require_reading(operation)
        return send(client, operation, request)

    client_module.AioBaseClient._make_api_call = send_if_reading


class _Operations:
    """S3's operations on objects, which are all that ``upload_file`` and ``download_file`` use."""

    def __init__(self, changes: ChangedKeys, client: Any, send: Callable[[str, Message], Message]) -> None:
        self._changes = changes
        self._client = client
        self._send = send

    def answer(self, operation: str, request: Message) -> Message:
        writers = {
            "PutObject": self._put,
            "CreateMultipartUpload": self._start_upload,
            "UploadPart": self._put_part,
            "CompleteMultipartUpload": self._join_parts,
            "DeleteObject": self._delete,
            "DeleteObjects": self._delete_many,
        }
        if operation in writers:
            return writers[operation](request) | _SUCCESS
        _require_reading(operation)
        if operation in ("GetObject", "HeadObject"):
            return self._get(operation, request)
        if operation in ("ListObjects", "ListObjectsV2"):
            return self._list(operation, request)
        return self._send(operation, request)

    def _put(self, request: Message) -> Message:
        _store(request.get("Body", b""), self._changes.for_writing(_key(request)))
        return self._describe(_key(request))

    def _start_upload(self, request: Message) -> Message:
        self._changes.folder.mkdir(parents=True, exist_ok=True)
        return {"UploadId": uuid.uuid4().hex}

    def _put_part(self, request: Message) -> Message:
        _store(request["Body"], self._part(request, request["PartNumber"]))
        return {"ETag": str(request["PartNumber"])}

    def _join_parts(self, request: Message) -> Message:
        with open(self._changes.for_writing(_key(request)), "wb") as file:
            for part in request["MultipartUpload"]["Parts"]:
                path = self._part(request, part["PartNumber"])
                file.write(path.read_bytes())
                path.unlink()
        return self._describe(_key(request))

    def _part(self, request: Message, number: int) -> Path:
        return self._changes.folder / f"{request['UploadId']}-{number}"

    def _delete(self, request: Message) -> Message:
        self._changes.delete(_key(request))
        return {}

    def _delete_many(self, request: Message) -> Message:
        objects = request["Delete"]["Objects"]
        for entry in objects:
            self._delete(request | entry)
        return {"Deleted": objects}

    def _get(self, operation: str, request: Message) -> Message:
        from botocore.response import StreamingBody

        key = _key(request)
        if self._changes.is_deleted(key):
            code = "NoSuchKey" if operation == "GetObject" else "404"
            raise self._client.exceptions.from_code(code)({"Error": {"Code": code, "Message": "Not Found"}}, operation)
        if not self._changes.content(key).exists():
            return self._send(operation, request)
        answer = self._describe(key) | _SUCCESS
        size = answer.pop("Size")
        if operation == "HeadObject":
            return answer | {"ContentLength": size}
        first, _, last = request.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")
        start = int(first) if first else max(size - int(last), 0)
        with open(self._changes.content(key), "rb") as file:
            file.seek(start)
            data = file.read(int(last) + 1 - start if first and last else -1)
        return answer | {"ContentLength": len(data), "Body": StreamingBody(io.BytesIO(data), len(data))}

    def _list(self, operation: str, request: Message) -> Message:
        """What has been written comes on the last page."""
        answer = self._send(operation, request)
        bucket = f"{request['Bucket']}/"
        prefix = request.get("Prefix", "")
        delimiter = request.get("Delimiter")
        written = [key.removeprefix(bucket) for key in self._changes.written() if key.startswith(bucket + prefix)]
        changed = {*written, *(key.removeprefix(bucket) for key in self._changes.deleted())}
        objects = [entry for entry in answer.pop("Contents", []) if entry["Key"] not in changed]
        folders = {entry["Prefix"] for entry in answer.pop("CommonPrefixes", [])}
        if not answer.get("IsTruncated"):
            for key in written:
                if delimiter and delimiter in key.removeprefix(prefix):
                    folders.add(prefix + key.removeprefix(prefix).partition(delimiter)[0] + delimiter)
                else:
                    objects.append({"Key": key} | self._describe(bucket + key))
        if objects:
            answer["Contents"] = sorted(objects, key=lambda entry: entry["Key"])
        if folders:
            answer["CommonPrefixes"] = [{"Prefix": folder} for folder in sorted(folders)]
        return answer | {"KeyCount": len(objects) + len(folders)}

    def _describe(self, key: str) -> Message:
        status = self._changes.content(key).stat()
        modified = datetime.fromtimestamp(status.st_mtime, timezone.utc)
        return {"Size": status.st_size, "ETag": f'"{status.st_mtime_ns}"', "LastModified": modified}


def _key(request: Message) -> str:
    return f"{request['Bucket']}/{request['Key']}"


def _store(body: Any, path: Path) -> None:
    if isinstance(body, str):
        body = body.encode()
    with open(path, "wb") as file:
        shutil.copyfileobj(body if hasattr(body, "read") else io.BytesIO(body), file)


def _require_reading(operation: str) -> None:
    if not operation.startswith(_READING):
        message = f"S3's {operation} cannot be diverted, and would change your files for real, so it was not sent"
        hint = "the job itself may be fine; use fsspec, or boto3's put_object, upload_file and delete_object"
        raise ConfigError(Finding.error("needs-real-files", "", message, hint))
