"""`verify` and `versions` on a running pipeline. test_comparison.py covers the comparing itself."""

import json
import subprocess
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from deltalake import DeltaTable

from infra.postgres_server import find_programs
from tests.support.lake import query_lake
from walbrook import consistent_versions

TRANSFER = r"""
\set id random(1, 2000)
begin; update {0}.paid set n = n + 1 where id = :id; insert into {0}.owed values (-1); commit;
"""


def test_no_false_alarm_and_versions_agree_while_many_write(schema, tmp_path):
    schema.begin(
        """create table paid as select id, 0 as n from generate_series(1, 2000) id;
           alter table paid add primary key (id);
           create table owed (n int); alter table owed replica identity full"""
    )
    (script := tmp_path / "transfer.sql").write_text(TRANSFER.format(schema.name))
    pgbench = [find_programs() / "pgbench", "--no-vacuum", "--client=8", "--rate=600", "--time=600", "--file", script]
    tables, counts = f"{schema.name}.*", []
    with subprocess.Popen([*pgbench, schema.database.plain_dsn()]) as load:
        try:
            for _ in range(2):
                report = schema.pipeline.verify(tables)
                assert [table.verdict for table in report.tables] == ["equal", "equal"], report
                assert len({table.lsn for table in report.tables}) == 1
                versions = consistent_versions(tables, url=schema.pipeline.address)
                assert f"{schema.name}.paid" in versions and "paid" not in versions
                sums = [
                    query_lake(t.path, "select sum(n) as n from t", t.version)["n"][0].as_py() for t in versions.tables
                ]
                assert sum(sums) == 0
                counts.append(max(sums))
            assert load.poll() is None
        finally:
            load.kill()
    assert 0 < counts[0] < counts[1]


def test_it_names_what_differs_in_the_data_files_and_repairs_it(schema):
    name = f"{schema.name}.t"
    path = schema.begin(
        "create table t (id int primary key, v text, w int); insert into t values (1, 'a', 1), (2, 'b', 2), (3, 'c', 3)"
    )["t"]["path"]
    schema.after("delete from t where id = 1")
    (file,) = Path(path).glob("*.parquet")
    rows = pq.read_table(file)
    rows = rows.set_column(0, "id", pa.array([1, 2, 4], pa.int32())).set_column(1, "v", pa.array(["a", "B", "c"]))
    pq.write_table(rows, file)

    found = schema.pipeline.cli("verify", name)
    assert found.returncode == 1, found.stderr
    assert f"{file.name} is not the one that was committed. Of 2 rows: 1 changed" in found.stdout
    assert sorted(found.stdout.splitlines()[1:4]) == [
        '  changed id=2: v is "b" in the source and "B" in the lake',
        "  extra id=4",
        "  missing id=3",
    ]
    report = json.loads(schema.pipeline.must("verify", name, "--repair", "--json"))
    (table,) = report["tables"]
    assert (report["ok"], table["verdict"], table["comparison"]["changed"]) == (True, "repaired", 1)
    version = schema.assert_equal()["t"]["version"]
    assert f"{name}: version {version} of {path}\n" in schema.pipeline.must("versions", name)


def test_it_does_not_vouch_for_a_version_that_someone_else_has_replaced(schema):
    path = schema.begin("create table t (id int primary key); insert into t values (1), (2)")["t"]["path"]
    DeltaTable(path).delete("id = 1")
    (table,) = schema.pipeline.verify(f"{schema.name}.t").tables
    assert (table.verdict, table.version, query_lake(path).num_rows) == ("equal", 2, 2)


def test_it_says_which_tables_it_could_not_compare(schema):
    schema.play("create table from_now (id int primary key); insert into from_now values (1); create table t (n int)")
    schema.follow()
    report = schema.pipeline.verify(f"{schema.name}.*")
    assert ([table.verdict for table in report.tables], report.ok) == (["skipped", "unverified"], False)
    assert "REPLICA IDENTITY FULL" in report.tables[1].reason
    assert schema.pipeline.cli("versions", f"{schema.name}.t").returncode == 1
    assert schema.pipeline.cli("verify", f"{schema.name}.typo").returncode == 2
