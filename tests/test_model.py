"""Plays random schemas, values, DML and DDL. Every version of every lake table must be a state that its source had.

For a long run: pytest tests/test_model.py --model-minutes 30 --model-seed 7 --timeout 0 -s
"""

import random
import re
import signal
import time
from collections import Counter
from contextlib import suppress

import psycopg
from deltalake import DeltaTable

from tests.support.lake import LakeRows, SourceRows
from tests.support.pipeline import eventually
from tests.support.random_sql import SETUP, Playwright

SCHEMAS = 5
QUICK_ROUNDS = ("live", "frozen", "frozen")
LONG_ROUNDS = ("live",) * 5 + ("frozen",) * 8 + ("stopped", "killed")
ROUNDS_PER_SCHEMA = 8


class Stage:
    """One schema, and every state that its tables have had."""

    def __init__(self, database, name, seed, script, playwright=Playwright):
        self.database, self.name, self.script = database, name, script
        self.random = random.Random(seed)
        self.connection = database.connect()
        self.connection.execute(f"create schema {name}; set search_path = {name}; {SETUP}")
        self.connection.execute("select setseed(%s)", [self.random.random()])
        self.playwright = playwright(self.random, self.connection)
        self.states = {}
        self.checked = {}
        self.played = Counter()

    def play_transaction(self):
        if self.random.random() < 0.6:
            self._play(in_transaction=False)
        else:
            with self.connection.transaction():
                self._note("begin")
                for _ in range(self.random.randint(2, 8)):
                    self._play(in_transaction=True)
                if self.random.random() < 0.1:
                    self._note("rollback")
                    raise psycopg.Rollback
                self._note("commit")
        self.remember()

    def _play(self, *, in_transaction):
        kind, statement = self.playwright.statement(ddl=self.random.random() < 0.15)
        with suppress(psycopg.DatabaseError):
            if in_transaction:
                with self.connection.transaction():
                    self.connection.execute(statement)
            else:
                self.connection.execute(statement)
            self.played[kind] += 1
            self._note(statement)

    def _note(self, statement):
        print(f"/* {self.name} {time.strftime('%X')} */ {statement};", file=self.script, flush=True)

    def remember(self):
        for table in self.database.tables_in(self.name):
            self.states[SourceRows.read(self.connection, self.name, table)] = None

    def check(self, pipeline, tables):
        for name in self.database.tables_in(self.name):
            table = tables[self.name, name]
            assert pipeline.difference(table) is None, (table, self.script.name)
            newest = DeltaTable(table["path"]).version()
            for version in range(self.checked.get(table["path"], 0), newest):
                lake = LakeRows(table["path"], version)
                assert any(_is_state(lake, state) for state in reversed(self.states)), (
                    table["path"],
                    version,
                    self.script.name,
                )
                self.played["versions checked"] += 1
            self.checked[table["path"]] = newest


def _is_state(lake, state):
    # Under another state's types, a text may not parse.
    with suppress(ValueError, ArithmeticError, AttributeError):
        return len(state.rows) == lake.rows.total() and lake.difference_from(state) is None


def follow_advice(pipeline):
    """Runs the SQL that refused tables ask for. A table may need it for one leaf after another."""
    pipeline.settle()
    errors = [table["error"] for table in pipeline.status()["tables"] if table["error"]]
    for error in errors:
        advice = re.search(r": run (ALTER TABLE .*);$", error)
        assert advice, error
        pipeline.database.run(advice[1])
    return not errors


def play_round(pipeline, stages, mode, chance):
    if mode == "frozen":
        pipeline.process.send_signal(signal.SIGSTOP)
    elif mode == "stopped":
        pipeline.stop()
    kill_at = chance.randrange(60) if mode == "killed" else None
    for step in range(60):
        chance.choice(stages).play_transaction()
        if step == kill_at:
            pipeline.close()
        elif mode == "live" and step % 20 == 19:
            pipeline.settle()
    if mode == "frozen":
        pipeline.process.send_signal(signal.SIGCONT)
    elif mode != "live":
        pipeline.start()


def play_rounds(pipeline, config, quick_rounds, new_stages, play):
    """Gives what was played. `new_stages` takes a prefix for schemas, a source of chance and the script."""
    seed, deadline = config.getoption("model_seed"), time.monotonic() + 60 * config.getoption("model_minutes")
    chance, stages, played, number = random.Random(seed), [], Counter(), 0
    with (pipeline.home / "played.sql").open("w") as script:
        while number < len(quick_rounds) or time.monotonic() < deadline:
            if number % ROUNDS_PER_SCHEMA == 0:
                for stage in stages:
                    played += stage.played
                    stage.connection.close()
                    pipeline.database.run(f"drop schema {stage.name} cascade")
                stages = new_stages(f"model_{number}", chance, script)
            mode = quick_rounds[number] if number < len(quick_rounds) else chance.choice(LONG_ROUNDS)
            print(f"-- round {number}, {mode}", file=script, flush=True)
            play(stages, mode, chance)
            number += 1
    played = sum((stage.played for stage in stages), played)
    print(f"Seed {seed}, {number} rounds: {dict(played.most_common())}")
    return played


def test_every_lake_version_is_a_state_of_the_source(new_pipeline, database, pytestconfig):
    database.run("create schema model")
    pipeline = new_pipeline("model*.*", "--partitions", 2).start()

    def new_stages(prefix, chance, script):
        return [Stage(database, f"{prefix}_{n}", chance.random(), script) for n in range(SCHEMAS)]

    def play(stages, mode, chance):
        play_round(pipeline, stages, mode, chance)
        eventually(lambda: follow_advice(pipeline))
        tables = pipeline.tables()
        for stage in stages:
            stage.check(pipeline, tables)

    played = play_rounds(pipeline, pytestconfig, QUICK_ROUNDS, new_stages, play)
    assert all(played[kind] for kind in ("insert", "update", "delete", "move_key", "add_column", "versions checked"))
