"""Excluded columns reach neither Kafka nor the lake."""

from tests.support.lake import query_lake
from tests.support.pipeline import eventually
from tests.support.topics import all_bytes

LARGE = "(select 'sesame' || string_agg(md5(n::text), '') from generate_series(1, 500) n)"


def test_they_stay_out_of_copies_and_events_through_renames_until_the_rules_change(services, database, new_pipeline):
    database.run(
        f"""create table people (id int primary key, secret text, name text, secret_sum numeric(4));
            create table log (secret text, n int); alter table log replica identity full;
            create table keyed (secret text primary key); create table wide (id int primary key, a int, b text);
            insert into people values (1, {LARGE}, 'one', 'NaN'); insert into log values ('sesame', 1), ('sesame2', 1);
            insert into keyed values ('sesame'); insert into wide values (1, 1, 'sesame')"""
    )
    rules = ["--exclude-columns", r"/.*\.secret.*/", "--include-columns", r"/public\.(people|log)\..*/,/public.wide.a/"]
    pipeline = new_pipeline("public.*", *rules).start()

    def rows(name):
        return [tuple(row.values()) for row in query_lake(pipeline.lake / "public" / name).to_pylist()]

    assert "excluded column secret is in the key" in pipeline.settle().stderr
    database.run(
        """update people set name = 'uno'; update wide set a = 2, b = 'sesame';
           delete from log where secret = 'sesame2';
           alter table people rename secret to harmless; alter table wide rename a to renamed;
           alter table keyed rename secret to harmless; alter table people add secret_new text default 'x';
           update people set secret_new = 'sesame', harmless = 'sesame', secret_sum = 'NaN';
           insert into keyed values ('sesame3');
           alter table log add secret_brief text; update log set secret_brief = 'sesame';
           alter table log drop secret_brief"""
    )
    pipeline.settle()
    assert list(map(rows, ("people", "log", "wide"))) == [[(1, "uno", None)], [(1, None)], [(1, 2, None)]]
    assert pipeline.verify("people,log,wide").ok and pipeline.tables()["public", "people"]["copies"] == 1
    for action in ("remove", "add"):
        pipeline.change_tables(action, "people")
    pipeline.settle()
    assert rows("people") == [(1, "uno", None)]
    stored = all_bytes(services.kafka, pipeline.name)
    assert b"uno" in stored and b"sesame" not in stored and "sesame" not in pipeline.log.read_text()

    pipeline.stop()
    pipeline.flags = [flag for flag in pipeline.flags if flag not in rules]
    pipeline.start()
    eventually(lambda: pipeline.tables()["public", "keyed"]["state"] != "ERRORED")
    assert pipeline.assert_equal("public")["people"]["copies"] == 2
