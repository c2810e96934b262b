"""The rows that may have entered a table's `where` without their large values, until they have been read again."""

type Key = tuple[int, tuple[bytes, ...]]  # the heap, and the texts of the key's columns
type Stored = tuple[tuple[int, tuple[str, ...]], ...]

# Past the first, a new copy is cheaper. Past the second, a record would be too large, and only a crash costs one.
MOST_OPEN_KEYS, _MOST_STORED_BYTES = 200_000, 200_000


def dump_keys(keys: set[Key]) -> Stored | None:
    if 10 * len(keys) > _MOST_STORED_BYTES or sum(len(text) for _, key in keys for text in key) > _MOST_STORED_BYTES:
        return None
    return tuple((heap, tuple(text.hex() for text in key)) for heap, key in sorted(keys))


def load_keys(stored: Stored) -> set[Key]:
    return {(heap, tuple(map(bytes.fromhex, key))) for heap, key in stored}
