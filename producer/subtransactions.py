"""Asks the source which subtransactions were rolled back, since its stream does not always say."""

from producer.postgres import Connection

# The stream's xids lack their epoch. Each lies within 2^31 of the present, on either side.
_ROLLED_BACK = """
select xid from unnest(%s::text::int8[]) as xid,
    (select pg_snapshot_xmax(pg_current_snapshot())::text::int8) as present (full_xid)
where pg_xact_status((full_xid + ((xid - full_xid + 2147483648) & 4294967295) - 2147483648)::text::xid8) = 'aborted'
"""


def rolled_back(connection: Connection, xids: list[int]) -> list[int]:
    """For subtransactions of a commit that is in the stream.

    A rollback is on record before its transaction commits, so this need not wait for the commit to be visible. The
    slot's `catalog_xmin` keeps that record from being removed.
    """
    return [xid for (xid,) in connection.execute(_ROLLED_BACK, ["{" + ",".join(map(str, xids)) + "}"])]
