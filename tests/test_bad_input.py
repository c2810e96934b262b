"""Bad input gets one sentence with the remedy and the documented exit status, and leaves nothing behind."""

import json
import os
import re
import socket
import subprocess
import sys
from contextlib import closing, nullcontext

import pytest

from infra.postgres_server import PostgresServer
from infra.processes import free_port
from producer.diagnosis import diagnose
from schemas.errors import UsageError
from schemas.settings import load_settings
from tests.support.database import Database
from tests.support.pipeline import walbrook


@pytest.fixture
def refused(database, tmp_path):
    database.run("create table orders (id int primary key)")

    def run(status, *flags, source=database, **options):
        defaults = ["--source", source.dsn, "--lake", tmp_path / "lake", "--state", tmp_path / "state"]
        done = walbrook(
            "run", *defaults, "--listen", f"127.0.0.1:{free_port()}", "--tables", "public.*", *flags, **options
        )
        assert (done.returncode, done.stdout, done.stderr.count("\n")) == (status, "", 1), done.stderr
        assert source.password not in done.stderr and "sesame" not in done.stderr
        assert (list(tmp_path.iterdir()), source.made_objects()) == ([], [])
        return done.stderr

    return run


def test_a_wrong_source(refused, database):
    assert "Cannot reach PostgreSQL" in refused(3, "--source", f"postgresql://me:sesame@127.0.0.1:{free_port()}/db")
    assert "refuses the login" in refused(2, "--source", database.dsn.replace(database.password, "sesame"))
    assert "PGPASSWORD" in refused(2, "--source", database.dsn.replace(f":{database.password}", ""))
    assert "does not exist" in refused(2, "--source", database.dsn + "_typo")
    assert "no PostgreSQL connection string" in refused(2, "--source", "mysql://me:sesame@127.0.0.1/db")
    assert "%40" in refused(2, "--source", "postgresql://me:open@sesame@127.0.0.1/db")


def test_a_low_wal_level(refused):
    with closing(PostgresServer({"wal_level": "replica"})) as server, closing(Database(server.dsn)) as source:
        assert "ALTER SYSTEM SET wal_level = logical; then restart" in refused(2, source=source)
        source.as_admin(f"alter role {source.name} noreplication")
        assert "may not replicate" in walbrook("check", "--source", source.dsn, "--tables", "public.*").stdout


def test_missing_grants_give_sql_that_works(refused, database):
    database.as_admin(
        f"alter role {database.name} noreplication; revoke create on database {database.name} from {database.name}"
    )
    for expected in ("ALTER ROLE", "GRANT CREATE ON DATABASE"):
        fix = re.search(": run (.*);", refused(2))[1]
        assert fix.startswith(expected)
        database.as_admin(fix)
    assert walbrook("check", "--source", database.dsn, "--tables", "public.*").stdout.endswith("Ready to run.\n")


def test_no_such_table(refused):
    assert "No table matches public.order: did you mean public.orders?" in refused(2, "--tables", "public.order")


def test_no_java(refused):
    assert "install Java 25" in refused(2, env={"PATH": "/nonexistent"})


def test_a_port_in_use(refused):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "give another --listen" in refused(2, "--listen", f"127.0.0.1:{taken.getsockname()[1]}")


def test_no_kafka(refused):
    assert "Kafka does not answer" in refused(3, "--kafka", f"127.0.0.1:{free_port()}")


def test_a_lake_that_is_a_file(refused):
    assert "is not a folder: give another --lake" in refused(2, "--lake", f"{__file__}/lake")


def test_bad_settings(refused, tmp_path_factory):
    config = tmp_path_factory.mktemp("config") / "walbrook.toml"
    config.write_bytes(b'\xef\xbb\xbfSource = "postgresql://me:sesame@db/shop"\r\n')
    assert f"Unknown setting Source in {config}: did you mean source?" in refused(2, "--config", config)
    assert "WALBROOK_LAEK: did you mean lake?" in refused(2, env=os.environ | {"WALBROOK_LAEK": "x"})
    assert "Bad setting partitions" in refused(2, "--partitions", "many")
    assert "needs a login" in refused(2, "--listen", "0.0.0.0:8083")
    assert "extra argument" in refused(2, "password=sesame")
    assert "--partitions" in refused(2, "--partition", "2")


def test_check_lists_the_sql_of_every_finding_and_changes_nothing(database):
    database.run("create table log (n int); create unlogged table scratch (id int primary key)")
    done = walbrook("check", "--source", database.dsn, "--tables", "public.*", "--json")
    fixes = [finding["sql"] for finding in json.loads(done.stdout)["findings"] if finding["severity"] == "table"]
    assert fixes == ['ALTER TABLE "public"."log" REPLICA IDENTITY FULL;', 'ALTER TABLE "public"."scratch" SET LOGGED;']
    assert (done.returncode, database.made_objects()) == (1, [])


def test_commands_with_no_pipeline_to_talk_to():
    for command in (["status"], ["wait", "--timeout", 0], ["tables", "add", "a.b"], ["tail"]):
        done = walbrook(*command, "--url", f"http://127.0.0.1:{free_port()}")
        assert (done.returncode, "start `walbrook run`" in done.stderr) == (3, True)


def test_a_running_pipeline_refuses_bad_names(shared):
    for command in (
        ["tables", "add", "idle.typo"],
        ["tables", "pause", "idle.typo"],
        ["tables", "add", "a.b.c"],
        ["tail", "x.y"],
    ):
        done = shared.cli(*command)
        assert (done.returncode, done.stderr.count("\n")) == (2, 1), done.stderr


def test_another_pipeline_on_the_same_slot_leaves_the_first_alone(shared):
    other = ["--listen", f"127.0.0.1:{free_port()}", "--name", "other", "--slot", shared.name]
    done = walbrook("run", *shared.flags, *other)
    assert (done.returncode, "is in use" in done.stderr.splitlines()[-1]) == (2, True)
    shared.assert_equal("idle")
    assert "Trying again" not in shared.log.read_text()


@pytest.mark.parametrize("name", ["walbrook.toml", "Walbrook.TOML"])
@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        (str.encode, None),
        (lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"), None),
        (lambda text: text.replace("history", "History").replace("trigger", "TRIGGER").encode(), None),
        (lambda text: text.encode("utf-16"), "not UTF-8"),
        (lambda text: text.replace("exclude", "Exclude").encode(), "did you mean exclude"),
        (lambda text: text.replace("[table", "[Table").encode(), "did you mean table"),
        (lambda text: text.replace('"shop.t"', "shop.t").encode(), r'as in \[table."shop.t"\]'),
        (lambda text: text.replace('"a"', "\u201ca\u201d").encode(), "not valid TOML.*line 6"),
        (lambda text: (r'lake = ".\data"' + "\n" + text).encode(), "line 1.*single quotes"),
    ],
)
def test_the_file_as_people_save_it_means_the_same_or_names_the_cause(tmp_path, monkeypatch, name, saved, cause):
    text = 'capture = "trigger"\n[table."shop.t"]\nmode = "history"\nwhere = """a\n> 1"""\nexclude = ["a"]\n'
    (tmp_path / name).write_bytes(saved(text))
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UsageError, match=cause) if cause else nullcontext():
        settings = load_settings({})
        assert settings.by_triggers
        assert settings.table["shop.t"].given == {"mode": "history", "where": "a\n> 1", "exclude": ["a"]}


@pytest.mark.skipif(sys.platform != "linux", reason="other file systems ignore letter case")
def test_two_files_that_differ_in_letter_case_are_refused(tmp_path, monkeypatch):
    for name in ("walbrook.toml", "Walbrook.toml"):
        (tmp_path / name).touch()
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UsageError, match=r"both Walbrook\.toml and walbrook\.toml"):
        load_settings({})


def test_a_file_that_the_editor_named_txt_is_not_passed_over(tmp_path, monkeypatch):
    (tmp_path / "walbrook.toml.txt").touch()
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UsageError, match=r"walbrook\.toml\.txt: rename it"):
        load_settings({})


def test_a_setting_that_the_producer_refuses_is_not_blamed_on_the_source():
    problem = diagnose(UsageError("shop.t has no column emial: did you mean email?"))
    assert (problem.code, str(problem)) == ("setting-unfit", "shop.t has no column emial: did you mean email?")


@pytest.mark.skipif(sys.platform != "linux" or os.getuid() != 0, reason="it must become another user")
def test_with_no_login_the_api_answers_no_other_user(shared):
    def status_for(user, path):
        script = 'exec 3<>"/dev/tcp/$1/$2"; printf "GET $3 HTTP/1.0\\r\\nHost: $1\\r\\n\\r\\n" >&3; head -1 <&3'
        command = ["bash", "-c", script, "bash", *shared.address.split(":"), path]
        return subprocess.run(command, user=user, capture_output=True, text=True, cwd="/").stdout.split()[1]

    assert [status_for(0, "/status"), status_for(65534, "/status"), status_for(65534, "/metrics")] == [
        "200",
        "403",
        "200",
    ]
