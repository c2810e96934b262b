"""Tells whether the stream still accounts for a table's rows after the catalog moved.

Each function gives the reason for a new copy, or None only where the rows provably need none.
"""

from producer.source import Attribute, Heap
from producer.typemap import prints_alike
from schemas.columns import Shape


def shape_drift(before: Shape, after: Shape) -> str | None:
    if before.key != after.key:
        return "its key changed"
    earlier = {column.id: column for column in before.columns}
    for column in after.columns:
        was = earlier.get(column.id, column)
        if was.hashed != column.hashed:
            return f"column {column.name} is hashed in another way now"
        # Under an override, the lake may hold less than the source.
        if was.type != column.type and (was.overridden or column.overridden or not column.type.holds(was.type)):
            return f"column {column.name} changed from {was.type} to {column.type}"
    return None


def heap_drift(before: Heap, after: Heap) -> str | None:
    if before.membership != after.membership:
        return "it was published anew, and changes in between may be missing"
    if before.attachment != after.attachment:
        return "it was attached anew"
    # Under FULL the stream does not show a time without the constraint, in which keys may have repeated.
    constraints = {index.constraint if (index := heap.key_index) else None for heap in (before, after)}
    if len(constraints) > 1 and "f" in (before.identity, after.identity):
        return "its primary key was made anew"
    rewritten = before.filenode != after.filenode
    for was, now in zip(before.attributes, after.attributes, strict=False):
        if now.published and (reason := _attribute_drift(was, now, rewritten)):
            return f"column {now.name} {reason}"
    added = [column.name for column in after.attributes[len(before.attributes) :] if column.published]
    if added and rewritten:
        return f"it was rewritten around the time that column {added[0]} was added"
    return None


def _attribute_drift(was: Attribute, now: Attribute, rewritten: bool) -> str | None:
    if not was.published:
        return "is no longer generated"
    if not prints_alike(was.type_oid, now.type_oid):
        return "changed its type"
    # ALTER TYPE ... USING leaves no other trace than this. VACUUM FULL also touches a column, to clear its missing
    # value; but unlike ALTER TYPE it keeps the column's default.
    kept_default = now.default_oid is not None and now.default_oid == was.default_oid
    if rewritten and was.xmin != now.xmin and not kept_default:
        return "was altered while the table was rewritten"
    if was.composites != now.composites:
        return "has a composite type that changed"
    if any(now.labels.get(oid) != label for oid, label in was.labels.items()):
        return "has an enum type whose labels changed"
    return None


def disturbs_copy(before: Heap, after: Heap) -> bool:
    """A rewrite makes a table look empty to an older snapshot, and COPY names columns as they are now."""
    return (before.filenode, before.attributes) != (after.filenode, after.attributes)
