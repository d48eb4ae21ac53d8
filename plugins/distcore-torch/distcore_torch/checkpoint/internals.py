"""The parts of torch's serialisation and distributed checkpoint that have no public name.

The tests read our files with ``torch.distributed.checkpoint.load``, so they show it when torch changes one of these.
"""

from __future__ import annotations

import functools
import io
import math
import pickle
import types
import zipfile
from collections.abc import Mapping, Sequence
from typing import Any, BinaryIO, NamedTuple, cast

import torch

import distcore
from distcore_torch.checkpoint.chunks import Box, Shape

_REBUILDERS = ("tensor", "tensor_v2", "tensor_v3", "parameter", "parameter_with_state", "sparse_tensor", "qtensor")
_METADATA_CLASSES = (
    *("Metadata", "MetadataIndex", "StorageMeta", "TensorProperties", "_MEM_FORMAT_ENCODING"),
    *("TensorStorageMetadata", "BytesStorageMetadata", "ChunkStorageMetadata"),
)
_ZIP_MAGIC = b"PK"
_SMALL_WRITE = 2**12
#: A byte that tells a small tensor's elements from whatever else ``torch.save`` writes.
_FILLER = 0xA5


class TensorUnpickler(distcore.DataUnpickler):
    """Also reads tensors, a distributed checkpoint's metadata, and what the script has told torch is safe."""

    allowed = distcore.DataUnpickler.allowed | {
        *(f"torch._utils._rebuild_{name}" for name in _REBUILDERS),
        *(f"torch.{name}" for name, value in vars(torch).items() if isinstance(value, torch.dtype | torch.qscheme)),
        *("torch.Size", "torch.device", "torch.Tensor", "torch.nn.parameter.Parameter"),
        *("torch._tensor._rebuild_from_type_v2", "torch.serialization._get_layout", "torch.storage.UntypedStorage"),
        *("torch.torch_version.TorchVersion", "torch._C.Generator"),
        *(f"torch.distributed.checkpoint.metadata.{name}" for name in _METADATA_CLASSES),
        "torch.distributed.checkpoint.filesystem._StorageInfo",
    }

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("torch.storage", "_load_from_bytes"):  # it would run any code, and fill a GPU
            return lambda content: torch_load(io.BytesIO(content), TensorUnpickler)
        for safe in torch.serialization.get_safe_globals():
            value, full_name = safe if isinstance(safe, tuple) else (safe, f"{safe.__module__}.{safe.__qualname__}")
            if full_name == f"{module}.{name}":
                return value
        return super().find_class(module, name)


def torch_load(file: BinaryIO, unpickler: type[pickle.Unpickler]) -> Any:
    """``torch.load`` onto the CPU, with that Unpickler."""
    is_zip = file.read(len(_ZIP_MAGIC)) == _ZIP_MAGIC
    is_script = is_zip and any("constants.pkl" in name for name in zipfile.ZipFile(file).namelist())
    file.seek(0)
    if is_script and unpickler is not pickle.Unpickler:  # torch.load() would run it past any Unpickler
        raise distcore.DistcoreError(
            "it holds TorchScript, which can run any code; pass trusted=True to load() if you trust whoever wrote it"
        )
    module = types.ModuleType("distcore_pickle")
    vars(module).update(Unpickler=unpickler, load=lambda stream, **options: unpickler(stream, **options).load())
    source = file if is_zip else io.BytesIO(file.read())  # torch would try to unpack a real file as a tar
    return torch.load(source, map_location="cpu", pickle_module=module, weights_only=False)


class _Sink:
    """A file that keeps only the length of a large write, which may be of memory that was never touched."""

    def __init__(self) -> None:
        self.writes: list[bytes | int] = []

    def write(self, content: bytes | memoryview) -> int:
        self.writes.append(bytes(content) if len(content) <= _SMALL_WRITE else len(content))
        return len(content)

    def flush(self) -> None:
        pass

    def total(self) -> int:
        return sum(write if isinstance(write, int) else len(write) for write in self.writes)


@functools.cache
def frame(dtype: torch.dtype, shape: Shape) -> tuple[bytes, bytes]:
    """What ``torch.save`` writes before and after the elements of any such tensor, if it computes no CRC."""
    size = math.prod(shape) * dtype.itemsize
    memory = torch.empty(size, dtype=torch.uint8, device="cpu")
    if size <= _SMALL_WRITE:
        memory.fill_(_FILLER)
    sink = _Sink()
    computes_crc = torch.serialization.get_crc32_options()
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(memory.view(dtype).view(shape), cast("BinaryIO", sink))
    finally:
        torch.serialization.set_crc32_options(computes_crc)
    elements = bytes([_FILLER]) * size if size <= _SMALL_WRITE else size
    if sink.writes.count(elements) != 1:
        raise distcore.PluginError(f"torch {torch.__version__} writes a tensor in a new way; upgrade distcore-torch")
    place = sink.writes.index(elements)
    writes = cast("list[bytes]", sink.writes)
    return b"".join(writes[:place]), b"".join(writes[place + 1 :])


def saved_size(tensor: torch.Tensor) -> int:
    """The number of bytes that ``torch.save`` writes."""
    sink = _Sink()
    torch.save(tensor, cast("BinaryIO", sink))
    return sink.total()


class Place(NamedTuple):
    """Where a chunk is stored."""

    file: str
    offset: int
    length: int
    #: Where its elements begin within that, if they are stored as they are in contiguous memory.
    elements_at: int | None


class Entry(NamedTuple):
    """A tensor of a checkpoint."""

    dtype: torch.dtype
    shape: Shape
    places: Sequence[tuple[Box, Place]]


def encode_metadata(entries: Mapping[str, Entry]) -> bytes:
    """The content of ``.metadata``."""
    from torch.distributed.checkpoint import metadata
    from torch.distributed.checkpoint.filesystem import _StorageInfo

    tensors: dict[str, metadata.STORAGE_TYPES] = {}
    storage = {}
    for key, entry in entries.items():
        chunks = []
        for number, (box, place) in enumerate(entry.places):
            chunks.append(metadata.ChunkStorageMetadata(torch.Size(box.offsets), torch.Size(box.sizes)))
            info = _StorageInfo(place.file, place.offset, place.length)
            vars(info)["elements_at"] = place.elements_at  # torch's reader passes over it
            storage[metadata.MetadataIndex(key, box.offsets, number)] = info
        properties = metadata.TensorProperties(entry.dtype)
        tensors[key] = metadata.TensorStorageMetadata(properties, torch.Size(entry.shape), chunks)
    return pickle.dumps(metadata.Metadata(tensors, {key: (key,) for key in entries}, storage, metadata.StorageMeta()))


def decode_metadata(metadata: Any) -> tuple[dict[str, Entry], dict[str, Place]]:
    """The tensors of an unpickled ``.metadata``, and the places of its other values."""
    places = {
        (index.fqn, tuple(index.offset or ())): Place(
            info.relative_path, info.offset, info.length, vars(info).get("elements_at")
        )
        for index, info in metadata.storage_data.items()
    }
    tensors = {}
    others = {}
    for key, stored in metadata.state_dict_metadata.items():
        if not hasattr(stored, "chunks"):
            others[key] = places[key, ()]
            continue
        boxes = [Box(tuple(chunk.offsets), tuple(chunk.sizes)) for chunk in stored.chunks if all(chunk.sizes)]
        found = [(box, places[key, box.offsets]) for box in boxes]
        tensors[key] = Entry(stored.properties.dtype, tuple(stored.size), found)
    return tensors, others
