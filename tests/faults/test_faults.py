"""After each fault the pipeline recovers by itself, `verify` passes, and every version of every table balances."""

import re
from contextlib import ExitStack

import pytest

from tests.faults.faults import kinds_for, strike
from tests.faults.world import World

SHORT_RUN = ("kill_postgres_in_copy", "cut_connections_in_ack", "kill_kafka_in_commit", "publication_dropped")


def play(home, seed, choose, **options):
    with ExitStack() as stack:
        world = World(stack, home, seed, **options)
        names = choose(world.random)
        for number, name in enumerate(names, 1):
            print(f"{number:3} {name}", end="", flush=True)
            print(f": {strike(world, name):.0f} s", flush=True)
        world.check_at_rest()
        transfers = sum(teller.transfers for teller in world.tellers)
        print(f"Seed {seed}: {len(names)} faults, {transfers} transfers, {world.auditor.versions} versions balance")


def test_a_few_faults(tmp_path):
    play(tmp_path, 1, lambda _: SHORT_RUN)


def test_a_few_faults_under_triggers(tmp_path):
    play(
        tmp_path,
        1,
        lambda _: ("kill_postgres_in_copy", "cut_connections_in_commit", "queue_dropped"),
        capture="trigger",
    )


@pytest.mark.long
@pytest.mark.timeout(0)
def test_random_faults(tmp_path, pytestconfig):
    capture = pytestconfig.getoption("capture_by")

    def choose(random):
        """Each kind once before any comes twice."""
        kinds = [name for name in kinds_for(capture) if re.search(pytestconfig.getoption("fault_names"), name)]
        count = pytestconfig.getoption("faults") or len(kinds)
        return [name for _ in range(0, count, len(kinds)) for name in random.sample(kinds, len(kinds))][:count]

    play(tmp_path, pytestconfig.getoption("fault_seed"), choose, own_disk=True, capture=capture)
