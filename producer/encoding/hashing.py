"""What stands in place of a hashed column's values: HMAC-SHA256 of their text in UTF-8, in hex."""

import hmac
from collections.abc import Sequence


def keyed_hash(texts: Sequence[bytes], key: bytes, codec: str | None = None) -> bytes:
    """Back to back."""
    distinct = dict.fromkeys(texts, b"")
    for text in distinct:
        plain = text.decode(codec, "surrogateescape").encode(errors="surrogateescape") if codec else text
        distinct[text] = hmac.digest(key, plain, "sha256")
    return b"".join(map(distinct.__getitem__, texts)).hex().encode()


def key_fingerprint(key: bytes) -> str:
    """No value of PostgreSQL's has a zero byte, so this is the hash of none."""
    return keyed_hash([b"\0"], key)[:8].decode()
