"""Deletion vectors, as the Delta protocol stores them."""

import struct
import uuid
import zlib
from base64 import z85decode, z85encode
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from pyroaring import BitMap64

type Descriptor = dict[str, Any]

_FILE_VERSION = b"\x01"
_PORTABLE = struct.pack("<I", 1681511377)
_ENCODED_UUID = 20


def path_of(folder: Path, vector: Descriptor) -> Path | None:
    """None if it lies in the log."""
    kind, text = vector["storageType"], vector["pathOrInlineDv"]
    if kind == "u":
        name = uuid.UUID(bytes=z85decode(text[-_ENCODED_UUID:]))
        return folder.joinpath(text[:-_ENCODED_UUID], f"deletion_vector_{name}.bin")
    return Path(unquote(urlsplit(text).path)) if kind == "p" else None


def read_vector(folder: Path, vector: Descriptor) -> BitMap64:
    size = vector["sizeInBytes"]
    if path := path_of(folder, vector):
        with path.open("rb") as file:
            file.seek(vector["offset"])
            framed = file.read(size + 8)
        if framed != _framed(stored := framed[4:-4]):
            raise OSError(f"{path} does not match its checksum")
    else:
        stored = z85decode(vector["pathOrInlineDv"])[:size]
    return BitMap64.deserialize(stored.removeprefix(_PORTABLE))


def write_vectors(folder: Path, bitmaps: Sequence[BitMap64]) -> tuple[Path, list[Descriptor]]:
    """All in one file."""
    name = {"storageType": "u", "pathOrInlineDv": z85encode(uuid.uuid4().bytes).decode()}
    path, vectors = path_of(folder, name), []
    assert path is not None
    with path.open("xb") as file:
        file.write(_FILE_VERSION)
        for bitmap in bitmaps:
            bitmap.run_optimize()
            stored = _PORTABLE + bitmap.serialize()
            vectors.append(name | {"offset": file.tell(), "sizeInBytes": len(stored), "cardinality": len(bitmap)})
            file.write(_framed(stored))
    return path, vectors


def _framed(stored: bytes) -> bytes:
    return len(stored).to_bytes(4) + stored + zlib.crc32(stored).to_bytes(4)
