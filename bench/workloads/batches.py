"""The apply stage alone: one batch at a time, which is whole in Kafka before the stage may see it."""

import random
import time

from bench.arena import Arena
from bench.figures import Metric, Samples
from bench.system import System
from bench.tables import ORDERS, UUID_ORDERS, Orders

_UPDATES, _DELETES = 9000, 1000
_RECENT_ROWS = 100_000
_WARM_UP_BATCHES, _BATCHES_PER_RUN = 5, 3


def apply_alone(arena: Arena, rows: int = 20_000_000, *, recent: bool) -> Samples:
    rows, table = arena.sized(rows, 2 * _RECENT_ROWS), ORDERS if recent else UUID_ORDERS
    keys = "recent" if recent else "random UUID"
    metric = Metric(f"Applying {_UPDATES + _DELETES:,} changes to {rows:,} rows, {keys} keys", "s", 2)
    table.create(arena.source, rows)
    chance, gone, customer = random.Random(1), set[int](), 10_000
    numbers = range(rows - _RECENT_ROWS + 1 if recent else 1, rows + 1)
    for system in arena.systems(runs=1):
        system.start_loaded("orders", rows - len(gone))
        for batch in range(-_WARM_UP_BATCHES, _BATCHES_PER_RUN * arena.runs):
            drawn = [n for n in chance.sample(numbers, _UPDATES + _DELETES + len(gone)) if n not in gone]
            updated, deleted, customer = drawn[:_UPDATES], drawn[-_DELETES:], customer + 1
            gone.update(deleted)
            seconds = _seconds_to_apply(system, table, updated, deleted, customer)
            if batch >= 0:
                yield metric, system.title, seconds
        system.stop()
        system.require_equal()
        system.close()


def _seconds_to_apply(system: System, table: Orders, updated: list[int], deleted: list[int], customer: int) -> float:
    """No row has had this customer before, so the lake's statistics show the batch."""
    with system.apply_paused():
        goal = system.captured() + len(updated) + len(deleted)
        table.change(system.source, updated, deleted, customer)
        system.until(lambda: system.captured() == goal)
        began = time.time()
    return system.await_value("orders", "customer_id", customer) - began
