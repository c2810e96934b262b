"""A power cut loses what was not synced, so the order of system calls is what keeps the lake and the local Kafka."""

import re
from pathlib import Path

import pytest

from tests.support.pipeline import WALBROOK, eventually

pytestmark = pytest.mark.long

TRACE = [
    "strace",
    "-f",
    "--seccomp-bpf",
    "-y",
    "-s",
    "2000",
    "-e",
    "trace=fsync,fdatasync,rename,renameat,sendmsg",
    "-o",
]


def test_files_are_on_disk_before_their_commit_and_the_commit_before_its_ack(database, new_pipeline, tmp_path):
    database.run("create table t (id int primary key, v text); insert into t values (1, 'a'), (2, 'a')")
    pipeline = new_pipeline("public.t", kafka=None)
    pipeline.process = pipeline.spawn([*TRACE, tmp_path / "trace", WALBROOK, "run", *pipeline.flags])
    eventually(lambda: "is running" in pipeline.log.read_text())
    pipeline.assert_equal("public")
    database.run("update t set v = 'b' where id = 1")
    table = pipeline.assert_equal("public")["t"]
    calls, folder = (tmp_path / "trace").read_text().splitlines(), Path(table["path"])

    def first(pattern, after=0):
        return next(number for number, call in enumerate(calls) if number > after and re.search(pattern, call))

    def synced(path, after=0):
        return first(rf"sync\(\d+<{re.escape(str(path))}>", after)

    commit = folder / "_delta_log" / f"{1:020}.json"
    committed = first(rf'rename.*"{re.escape(str(commit))}"')
    files = [*folder.glob("*.parquet"), *folder.glob("deletion_vector_*")]
    assert len(files) == 3 and all(synced(folder, synced(file)) < committed for file in files)
    assert committed < synced(commit.parent, synced(commit)) < first(r'sendmsg.*ack/.*version\\":1,')
    event = first(r"sync\(\d+<.*\.public\.t-0/\d+\.log>")
    assert first(r"sync\(\d+<.*\.control-0/\d+\.log>", event) < committed
