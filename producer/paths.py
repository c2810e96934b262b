"""Which lake table each source table feeds.

A renamed table keeps its path. But when a table takes over a name, as in a swap, readers expect it under that name.
"""

from collections.abc import Collection, Mapping

from schemas.control import Table
from schemas.names import lake_path, short_hash


def free_path(schema: str, name: str, taken: Collection[str]) -> str:
    """Some file systems ignore letter case, so `T` must not lie beside `t`."""
    path = lake_path(schema, name)
    collides = any(other != path and other.casefold() == path.casefold() for other in taken)
    return f"{path}-{short_hash(path)}" if collides else path


def path_moves(tables: Mapping[int, Table], left: Collection[str]) -> dict[int, str]:
    """The new path of each table that must move."""
    taken = {table.path for table in tables.values()}
    homes = {oid: lake_path(table.schema, table.name) for oid, table in tables.items()}
    away = {oid for oid, table in tables.items() if table.path != homes[oid]}
    moving = {oid for oid in away if homes[oid] in taken or homes[oid] in left}
    while True:
        claimed = {home for oid, home in homes.items() if oid in moving or oid not in away}
        displaced = {oid for oid in away - moving if tables[oid].path in claimed}
        if not displaced:
            targets = {oid: free_path(tables[oid].schema, tables[oid].name, taken) for oid in moving}
            return {oid: path for oid, path in targets.items() if path != tables[oid].path}
        moving |= displaced
