"""Each table setting beside a plain mirror: a first copy, and then a backlog of changes."""

import time
from dataclasses import replace
from typing import Any

from bench.arena import Arena
from bench.figures import Metric, Samples
from bench.tables import ORDERS
from bench.walbrook_system import Walbrook
from walbrook import verify
from walbrook.commands.wait import wait_for_lake

_SECTIONS: dict[str, dict[str, Any]] = {
    "`mirror`": {},
    "`where`": {"where": "total > 1 and status <> 'void'"},
    "`exclude`": {"exclude": ["note", "attributes"]},
    "`hash` of two unique columns": {"hash": ["id", "reference"]},
    "`soft_delete`": {"mode": "soft_delete"},
    "`history`": {"mode": "history"},
    "`changelog`": {"mode": "changelog"},
    "`metadata`": {"metadata": True},
    "`change_data_feed`": {"change_data_feed": True},
    "`partition_by`, 9 values": {"partition_by": ["quantity"]},
    "`cluster_by`": {"cluster_by": ["customer_id"]},
    "`shard`": {"shard": "one"},
}


def table_settings(arena: Arena, rows: int = 1_000_000) -> Samples:
    """One running pipeline takes the table under each setting in turn, so that no start counts."""
    rows, source = arena.sized(rows), arena.source
    source.execute("create table idle (id int primary key)")
    (system,) = replace(arena, kinds=[Walbrook]).systems(runs=1)
    assert isinstance(system, Walbrook)
    system.start_loaded("idle", 0)
    source.execute("create schema aside; set search_path = aside")

    def seconds_after(path: str, body: dict[str, Any]) -> float:
        began = time.monotonic()
        system.client.request("POST", path, {"tables": ["aside.orders"]} | body)
        system.until(lambda: not any(table.touches for table in system.client.pipeline().tables))
        wait_for_lake(system.client, None)
        return time.monotonic() - began

    for run in range(-1, arena.runs):  # the first warms it up
        for number, (title, section) in enumerate(list(_SECTIONS.items())[: None if run >= 0 else 1]):
            ORDERS.create(source, rows)
            settings = section | {"target": f"run{run + 1}.orders{number}"}
            rates = {"First copy": rows / seconds_after("/tables/add", {"settings": settings})}
            system.client.request("PUT", f"/connectors/{system.name}/stop")
            ORDERS.write_backlog(source, rows, 1000)
            began = time.monotonic()
            system.client.request("PUT", f"/connectors/{system.name}/resume")
            wait_for_lake(system.client, None)
            rates["Catch-up"] = rows / (time.monotonic() - began)
            if not section:
                rates["`tables touch`"] = rows / seconds_after("/tables/touch", {"where": f"id <= {rows}"})
            assert verify("aside.orders", url=system.address).ok
            source.execute("drop table orders")
            wait_for_lake(system.client, None)
            system.client.request("POST", "/tables/set", {"tables": ["aside.orders"], "unset": list(settings)})
            for what, rate in rates.items() if run >= 0 else ():
                yield Metric(f"{what} of {rows:,} rows under {title}", "rows/s"), system.title, rate
