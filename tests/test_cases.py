"""The SQL cases in cases/, each played before the pipeline starts, while it runs, and while it is stopped.

A case is set-up, then parts that start with `-- step`. Its `-- expect:` lines say that it needs `one copy`, may have
`rescued` values, or has a `refused NAME` table.
"""

import re
from contextlib import closing
from pathlib import Path

import pytest

from tests.support.database import Database
from tests.support.lake import LakeRows
from tests.support.pipeline import Pipeline

FILES = sorted((Path(__file__).parent / "cases").glob("*.sql"))
KEYED = [file for file in FILES if not re.match("key_none_(full|through)", file.stem)]
MODES = ("copy", "live", "backlog")


class Play:
    def __init__(self, file, mode):
        text = file.read_text(encoding="utf-8")
        self.schema, self.mode = f"{mode}_{file.stem}", mode
        self.setup, *self.steps = re.split(r"^-- step\n", text, flags=re.MULTILINE)
        self.expected = re.findall(r"^-- expect: (.+)$", text, flags=re.MULTILINE)
        self.verdicts = []

    def judge(self, pipeline, tables):
        for name in pipeline.database.tables_in(self.schema):
            self.verdicts.append(self._fault(pipeline, name, tables.get((self.schema, name))))

    def _fault(self, pipeline, name, table):
        if table is None:
            return f"{name} is not in the status"
        if f"refused {name}" in self.expected:
            return None if table["state"] == "ERRORED" and table["error"] else f"{name} was not refused"
        if "one copy" in self.expected and table["copies"] != 1:
            return f"{name} has {table['copies']} copies, since {table['copy_reason']}"
        if difference := pipeline.difference(table):
            return f"{name}: {difference}"
        return (
            f"{name} rescued a value"
            if "rescued" not in self.expected and any(LakeRows(table["path"]).rescued)
            else None
        )


def advance(pipeline, plays, steps):
    for play in plays:
        pipeline.database.psql(play.schema, "\n".join(play.steps[steps]))


def judge(pipeline, plays):
    pipeline.settle()
    tables = pipeline.tables()
    for play in plays:
        play.judge(pipeline, tables)


def play_all(services, home, files, modes, *flags):
    plays = {mode: [Play(file, mode) for file in files if mode in modes] for mode in MODES}
    every = {play.schema: play for group in plays.values() for play in group}
    with closing(Database(services.admin_dsn)) as database:
        for play in every.values():
            database.psql(play.schema, f"create schema {play.schema};\n{play.setup}")
        patterns = ",".join(f"{mode}_*.*" for mode in modes)
        with closing(Pipeline(database, services.kafka, home, patterns, *flags)) as pipeline:
            advance(pipeline, plays["copy"], slice(None))
            judge(pipeline.start(), every.values())
            for step in range(max(len(play.steps) for play in plays["live"])):
                moving = [play for play in plays["live"] if step < len(play.steps)]
                advance(pipeline, moving, slice(step, step + 1))
                judge(pipeline, moving)
            pipeline.change_tables("remove", [f"{mode}_*.*" for mode in modes if mode != "backlog"])
            pipeline.stop()
            advance(pipeline, plays["backlog"], slice(None))
            judge(pipeline.start(), plays["backlog"])
    return every


@pytest.fixture(scope="module")
def played(services, tmp_path_factory):
    return play_all(services, tmp_path_factory.mktemp("cases"), FILES, MODES)


@pytest.fixture(scope="module")
def played_by_triggers(services, tmp_path_factory):
    return play_all(services, tmp_path_factory.mktemp("cases"), KEYED, MODES[1:], "--capture", "trigger")


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("case", [file.stem for file in FILES])
def test_lake_equals_source(played, case, mode):
    verdicts = played[f"{mode}_{case}"].verdicts
    assert verdicts
    assert [fault for fault in verdicts if fault] == []


@pytest.mark.parametrize("mode", MODES[1:])
@pytest.mark.parametrize("case", [file.stem for file in KEYED])
def test_lake_equals_source_under_triggers(played_by_triggers, case, mode):
    verdicts = played_by_triggers[f"{mode}_{case}"].verdicts
    assert verdicts
    assert [fault for fault in verdicts if fault] == []
