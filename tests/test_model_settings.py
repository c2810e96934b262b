"""Plays random DML and DDL on tables with random combinations of settings, amid resyncs, touches and kills.

`verify` compares all columns. Beside it, three columns that no statement drops are held against what the source had
after each transaction. For a long run, give the options of test_model.py.
"""

import hmac
import json
from collections import Counter
from contextlib import suppress
from dataclasses import replace

from deltalake import DeltaTable

from producer.setup import stored_state
from schemas.errors import UsageError
from schemas.kafka import Cluster
from schemas.names import delta_field_names
from tests.support.lake import query_lake
from tests.support.pipeline import eventually
from tests.support.random_sql import TYPES, Playwright, quoted
from tests.test_model import Stage, follow_advice, play_round, play_rounds

KEY = "the key of the model test"
MODES = ("mirror", "soft_delete", "history", "changelog", "history", "mirror")
QUICK_ROUNDS = ("live", "frozen", "killed")
STEADY = "select attname from pg_attribute where attrelid = %s::regclass and attnum between 1 and 3 order by attnum"


class SteadyPlaywright(Playwright):
    """It keeps the tables, their keys, and their first three columns, which it may rename."""

    def _ddl(self, table, count):
        choices = [self.add_column, self.rename_column] * 2 + [self.swap_columns, self.change_enum, self.housekeep]
        return [*choices, self.truncate, self.drop_column, self.change_type]

    def _steady(self, table):
        return [name for (name,) in self._rows(STEADY.replace("attname", "quote_ident(attname)"), table.name)]

    def drop_column(self, table):
        return super().drop_column(_without(table, self._steady(table)))

    def change_type(self, table):
        return super().change_type(_without(table, self._steady(table)))

    def swap_columns(self, table):
        """A column that takes the name `secret` turns private, which the second must not."""
        return super().swap_columns(_without(table, [self.random.choice(["secret", self._steady(table)[1]])]))


def _without(table, names):
    return replace(table, columns=[table.columns[0], *(each for each in table.columns[1:] if each[0] not in names)])


class ShapedStage(Stage):
    def __init__(self, pipeline, name, seed, script, mode):
        super().__init__(pipeline.database, name, seed, script, SteadyPlaywright)
        self.pipeline, self.mode, self.moments, self.versions = pipeline, mode, [], set()
        self.settings = self._random_settings()
        for table in ("t_1", "t_2"):
            columns = f"id int primary key, n int, secret text, large text, a {self.random.choice(TYPES)}"
            create = f"create table {table} ({columns})"
            if self.random.random() < 0.3:
                create += " partition by hash (id)" + "".join(
                    f"; create table {table}_leaf{n} partition of {table} for values with (modulus 2, remainder {n})"
                    for n in range(2)
                )
            self._note(create)
            self.connection.execute(f"{create}; insert into {table} select n, n % 2 from generate_series(1, 8) n")
        self._note(f"-- {json.dumps(self.settings)}")
        pipeline.client.request("POST", "/tables/add", {"tables": [f"{name}.t_*"], "settings": self.settings})

    def _random_settings(self):
        options = {
            "where": "n > 0",
            self.random.choice(["hash", "exclude"]): ["secret"],
            "shard": "auto",
            "metadata": True,
            "change_data_feed": True,
            "partition_by": ["n"],
            "cluster_by": ["id"],
        }
        settings = {name: value for name, value in options.items() if self.random.random() < 0.6}
        if "shard" in settings:
            settings |= {"target": f"{self.name}.all", "also": {f"{self.name}.others": {"where": "id % 2 = 0"}}}
        return settings | {"mode": self.mode}

    def remember(self):
        rows = {table: self._source_rows(table) for table in ("t_1", "t_2")}
        self.moments.append((self.connection.execute("select clock_timestamp()").fetchone()[0], rows))

    def _names(self, table):
        return [name for (name,) in self.connection.execute(STEADY, [table])][: 3 - ("exclude" in self.settings)]

    def _source_rows(self, table):
        names = list(map(quoted, self._names(table)))
        condition = f"{names[1]} > 0" if "where" in self.settings else "true"
        rows = self.connection.execute(f"select {', '.join(names)} from {table} where {condition}".encode())

        def shown(secret):
            is_hashed = "hash" in self.settings and secret is not None
            return hmac.new(KEY.encode(), secret.encode(), "sha256").hexdigest() if is_hashed else secret

        return Counter(tuple(map(str, (*row[:2], *map(shown, row[2:])))) for row in rows)

    def disturb(self):
        action, body = self.random.choice([("resync", {}), ("touch", {}), ("touch", {"keys": [1, 2, 99]})])
        with suppress(UsageError):
            self.pipeline.client.request("POST", f"/tables/{action}", body | {"tables": [f"{self.name}.t_1"]})
            self._note(f"-- {action} {body}")
            self.played[action] += 1

    def check(self, tables, breaks):
        """`breaks` are the tables whose events could not tell every change in this round."""
        for name in ("t_1", "t_2"):
            status = tables[self.name, name]
            schema = json.loads(DeltaTable(status["path"]).schema().to_json())["fields"]
            schema = [each for each in schema if each["name"] != "_rescued_data"]
            fields = {each["metadata"].get("source_name", each["name"]).casefold(): each["name"] for each in schema}
            fields |= {each["metadata"].get("source_name", each["name"]): each["name"] for each in schema}
            lake = [row for row in query_lake(status["path"]).to_pylist() if row.get("_shard") == status["shard"]]
            # Shards share a field by its legal name, and it has the source name of only one.
            own = [fields.get(n) or fields.get(n.casefold()) or delta_field_names([n])[0] for n in self._names(name)]

            def rows_at(moment, lake=lake, own=own):
                valid = (
                    row
                    for row in lake
                    if not row.get("_deleted_at") and row.get("_valid_from", moment) <= moment
                    if not row.get("_valid_to") or moment < row["_valid_to"]
                )
                return Counter(tuple(str(row[field]) for field in own) for row in valid)

            is_exact = self.mode == "history" and status["id"] not in breaks
            for moment, rows in self.moments if is_exact else ():
                assert rows_at(moment) == rows[name], (status, moment, self.script.name)
                self.played["moments checked"] += 1
            if self.mode != "changelog":
                now = self.connection.execute("select clock_timestamp()").fetchone()[0]
                assert rows_at(now) == self._source_rows(name), (status, self.script.name)
            if self.mode in ("history", "changelog"):
                versions = {(name, row["_lsn"], str(row[own[0]])) for row in lake}
                assert versions >= {each for each in self.versions if each[0] == name}, (status, self.script.name)
                self.versions |= versions
        self.moments.clear()


def test_settings_hold_in_combination(services, new_pipeline, database, pytestconfig):
    database.run("create table idle (id int primary key)")
    capture = pytestconfig.getoption("capture_by")
    modes = MODES if capture == "logical" else MODES[:2] * 3
    pipeline = new_pipeline("idle", "--partitions", 2, "--hash-key", KEY, "--capture", capture).start()

    def new_stages(prefix, chance, script):
        stages = [ShapedStage(pipeline, f"{prefix}_{n}", chance.random(), script, m) for n, m in enumerate(modes)]
        eventually(lambda: follow_advice(pipeline))
        return stages

    def play(stages, mode, chance):
        began = stored_state(Cluster(services.kafka), pipeline.name).cut.number
        for stage in chance.sample(stages, 3):
            stage.disturb()
        play_round(pipeline, stages, mode, chance)
        eventually(lambda: not any(table["touches"] for table in pipeline.status()["tables"]))
        pipeline.wait()
        assert [table for table in pipeline.verify().tables if table.verdict != "equal"] == [], stages[0].script.name
        control = stored_state(Cluster(services.kafka), pipeline.name)
        breaks = {key for key, table in control.tables.items() if table.unbroken_since > began}
        for stage in stages:
            stage.check(pipeline.tables(), breaks)

    played = play_rounds(pipeline, pytestconfig, QUICK_ROUNDS, new_stages, play)
    assert all(played[kind] for kind in ("update", "move_key", "add_column", "touch", "resync"))
    assert played["moments checked"] or "history" not in modes
