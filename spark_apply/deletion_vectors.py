"""Deletion vectors, as the Delta protocol stores them."""

import struct
import uuid
import zlib
from base64 import z85decode, z85encode
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import unquote

from pyroaring import BitMap64

from spark_apply.table_folder import TableFolder

type Descriptor = dict[str, Any]

_FILE_VERSION = b"\x01"
_PORTABLE = struct.pack("<I", 1681511377)
_ENCODED_UUID = 20


def name_of(vector: Descriptor) -> str | None:
    """That of its file. None if it lies in the log."""
    kind, text = vector["storageType"], vector["pathOrInlineDv"]
    if kind == "u":
        name = uuid.UUID(bytes=z85decode(text[-_ENCODED_UUID:]))
        return str(PurePosixPath(text[:-_ENCODED_UUID], f"deletion_vector_{name}.bin"))
    return unquote(text).removeprefix("file:") if kind == "p" else None


def read_vector(folder: TableFolder, vector: Descriptor) -> BitMap64:
    size = vector["sizeInBytes"]
    if name := name_of(vector):
        with folder.open(name) as file:
            framed = file.read_at(size + 8, vector["offset"])
        if framed != _framed(stored := framed[4:-4]):
            raise OSError(f"{folder.path}/{name} does not match its checksum")
    else:
        stored = z85decode(vector["pathOrInlineDv"])[:size]
    return BitMap64.deserialize(stored.removeprefix(_PORTABLE))


def write_vectors(folder: TableFolder, bitmaps: Sequence[BitMap64]) -> list[Descriptor]:
    """All in one file, which is durable when this returns."""
    name = {"storageType": "u", "pathOrInlineDv": z85encode(uuid.uuid4().bytes).decode()}
    path, vectors = name_of(name), []
    assert path is not None
    with folder.create(path) as file:
        file.write(_FILE_VERSION)
        for bitmap in bitmaps:
            bitmap.run_optimize()
            stored = _PORTABLE + bitmap.serialize()
            vectors.append(name | {"offset": file.tell(), "sizeInBytes": len(stored), "cardinality": len(bitmap)})
            file.write(_framed(stored))
    folder.sync([path])
    return vectors


def _framed(stored: bytes) -> bytes:
    return len(stored).to_bytes(4) + stored + zlib.crc32(stored).to_bytes(4)
