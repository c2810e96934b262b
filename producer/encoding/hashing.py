"""What stands in place of a hashed column's values: HMAC-SHA256 of their text in UTF-8, in hex."""

from collections.abc import Sequence
from hashlib import sha256

_BLOCK_BYTES = 64


def keyed_hash(texts: Sequence[bytes], key: bytes, codec: str | None = None) -> bytes:
    """Back to back. This is RFC 2104 with the key hashed once, which takes half the time of `hmac` for short texts."""
    block = (sha256(key).digest() if len(key) > _BLOCK_BYTES else key).ljust(_BLOCK_BYTES, b"\0")
    new_inner, new_outer = (sha256(bytes(byte ^ pad for byte in block)).copy for pad in (0x36, 0x5C))
    distinct = dict.fromkeys(texts, b"")
    for text in distinct:
        plain = text.decode(codec, "surrogateescape").encode(errors="surrogateescape") if codec else text
        inner, outer = new_inner(), new_outer()
        inner.update(plain)
        outer.update(inner.digest())
        distinct[text] = outer.digest()
    return b"".join(map(distinct.__getitem__, texts)).hex().encode()


def key_fingerprint(key: bytes) -> str:
    """No value of PostgreSQL's has a zero byte, so this is the hash of none."""
    return keyed_hash([b"\0"], key)[:8].decode()
