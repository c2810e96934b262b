"""Kafka Connect's API, on one worker that has no pipeline of its own."""

import json
import os
from contextlib import closing

import httpx
import pytest
from confluent_kafka import Producer
from kafka_connect import KafkaConnect
from requests import HTTPError

from producer.topics import COMPACTED_CONFIG, COPY_CONFIG, Topics
from schemas.kafka import Cluster, client_config, list_topics
from schemas.settings import Settings
from tests.support.database import Database
from tests.support.lake import LakeRows, SourceRows
from tests.support.pipeline import Pipeline, eventually, walbrook
from tests.support.topics import all_bytes
from walbrook.client import Client
from walbrook.commands.wait import wait_for_lake

DEBEZIUM = "io.debezium.connector.postgresql.PostgresConnector"
LOGIN = "sesame-of-the-api"
TABLES = """create table orders (id int primary key, note text); create table people (id int primary key, name text);
            insert into orders values (1, 'a'); insert into people values (1, 'b')"""


class Worker(Pipeline):
    def __init__(self, database, kafka, home):
        super().__init__(database, kafka, home, "")
        self.name, self.kafka, self.secrets = f"worker-{database.name}", kafka, home / "secrets"
        self.secrets.mkdir()
        self.flags = ["--lake", self.lake, "--name", self.name, "--state", home / "state", "--listen", self.address]
        self.flags += ["--kafka", kafka, "--secret-folders", self.secrets, "--secret-variables", "SHOP_*"]
        self.flags += ["--log-format", "json"]
        passwords = dict.fromkeys(("SHOP_PASSWORD", "PGPASSWORD"), database.password)
        self.environment = os.environ | {"WALBROOK_API_PASSWORD": LOGIN}
        self.client = self.client_of(None)
        self.connect = KafkaConnect(f"http://{self.address}", auth=f"walbrook:{LOGIN}")
        self.http = httpx.Client(
            base_url=f"http://{self.address}", auth=("walbrook", LOGIN), trust_env=False, timeout=90
        )
        self.start(env=self.environment | passwords)

    def client_of(self, pipeline):
        return Client(Settings(api_password=LOGIN), self.address, pipeline)

    def cli(self, *arguments, **options):
        return super().cli(*arguments, env=self.environment, **options)

    def config(self, database, **keys):
        """Underscores in `keys` stand for dots."""
        (file := self.secrets / f"{database.name}.properties").write_text(
            f"# a login\r\npassword = {database.password}\r\n"
        )
        return {
            "name": database.name,
            "connector.class": DEBEZIUM,
            "tasks.max": 1,
            "plugin.name": "pgoutput",
            "database.hostname": database.connection.info.host,
            "database.port": database.connection.info.port,
            "database.user": database.name,
            "database.password": f"${{file:{file}:password}}",
            "database.dbname": database.name,
            "lake_folder": database.name,
        } | {key.replace("_", "."): value for key, value in keys.items()}

    def create(self, database, **keys):
        config = self.config(database, **keys)
        return self.connect.create_connector({"name": config["name"], "config": config})["name"]

    def equal_tables(self, name, database):
        """Waits, and compares."""
        client = self.client_of(name)
        wait_for_lake(client, 600)
        tables = {table.table: table for table in client.pipeline().tables}
        for table in tables.values():
            assert (
                LakeRows(table.path).difference_from(SourceRows.read(database.connection, "public", table.table))
                is None
            )
        return tables

    def states(self, name):
        status = self.connect.get_connector_status(name)
        return status["connector"]["state"], [task["state"] for task in status["tasks"]]

    def errors(self, config):
        answer = self.connect.validate_connector_config("PostgresConnector", config)
        found = {
            each["value"]["name"]: each["value"]["errors"][0] for each in answer["configs"] if each["value"]["errors"]
        }
        assert answer["error_count"] == len(found) and "sesame" not in json.dumps(answer)
        return found


@pytest.fixture(scope="module")
def running(services, tmp_path_factory):
    with closing(Database(services.admin_dsn)) as own:
        worker = Worker(own, services.kafka, tmp_path_factory.mktemp("worker"))
        with closing(worker):
            yield worker


@pytest.fixture
def worker(running, database):
    database.run(TABLES)
    yield running
    running.connect.delete_all_connectors()


def test_a_connector_through_its_life(worker, database):
    connect, name = worker.connect, database.name
    assert connect.get_cluster_info()["kafka_cluster_id"] == Topics(Cluster(worker.kafka)).cluster_id()
    assert DEBEZIUM in [plugin["class"] for plugin in connect.list_connector_plugins()]
    worker.create(database, table_include_list=r"PUBLIC\.orders", topic_prefix=f"{name}.cdc")
    assert list(worker.equal_tables(name, database)) == ["orders"]
    assert connect.list_connectors(state="running") == worker.http.get("/connectors/").json() == [name]
    assert connect.list_connector_topics(name) == {name: {"topics": [f"{name}.cdc.public.orders"]}}
    with pytest.raises(HTTPError, match="409"):
        worker.create(database)

    config = connect.get_connector_config(name)
    assert (
        connect.update_connector(name, config | {"table.include.list": "public.orders, public.pe.+"})["type"]
        == "source"
    )
    assert [table.copies for table in worker.equal_tables(name, database).values()] == [1, 1]
    assert [task["config"]["table"] for task in connect.list_connector_tasks(name)] == [
        "public.orders",
        "public.people",
    ]
    both = worker.http.get("/connectors?expand=status&expand=info").json()[name]
    assert (both["info"], both["status"]) == (connect.get_connector(name), connect.get_connector_status(name))

    worker.must("tables", "pause", "public.people")
    connect.pause_connector(name)
    eventually(lambda: worker.states(name) == ("PAUSED", ["PAUSED"] * 2))
    database.run("update orders set note = 'while paused'")
    eventually(lambda: worker.tables()["public", "orders"]["queued_events"] == 1)
    assert (waited := worker.cli("wait")).returncode == 1 and "is paused" in waited.stderr
    connect.resume_connector(name)
    eventually(lambda: worker.states(name) == ("RUNNING", ["RUNNING", "PAUSED"]))
    worker.must("tables", "resume", "public.people")

    connect.stop_connector(name)
    assert worker.states(name) == ("STOPPED", [])
    database.run("update orders set note = 'while stopped'")
    eventually(lambda: worker.status()["unread_wal_bytes"])
    connect.resume_connector(name)
    assert connect.restart_connector(name) is None
    assert connect.restart_connector(name, include_tasks=True)["name"] == name
    assert [table.copies for table in worker.equal_tables(name, database).values()] == [1, 1]

    assert worker.http.patch(f"/connectors/{name}/config", json={"table.exclude.list": ".*people"}).status_code == 200
    assert list(worker.equal_tables(name, database)) == ["orders"]
    connect.delete_connector(name)
    assert (connect.list_connectors(), database.made_objects()) == ([], [])
    assert worker.http.get(f"/connectors/{name}/status").json()["error_code"] == 404

    database.run("delete from people")
    assert worker.http.put(f"/connectors/{name}/config", json=config | {"table.include.list": None}).status_code == 201
    assert worker.equal_tables(name, database)["people"].rows == 0
    worker.must("drop", "--pipeline", name, "--yes")
    assert (connect.list_connectors(), database.made_objects()) == ([], [])
    eventually(lambda: not [topic for topic in list_topics(Cluster(worker.kafka)) if topic.startswith(name)])


def test_offsets_change_only_when_stopped_and_never_leave_a_gap(worker, database):
    name, http = worker.create(database, snapshot_mode="no_data"), worker.http
    wait_for_lake(worker.client, 600)
    worker.must("tables", "resync", "public.*")
    worker.equal_tables(name, database)
    path = f"/connectors/{name}/offsets"
    assert http.delete(path).status_code == 400
    worker.connect.stop_connector(name)
    (stored,) = http.get(path).json()["offsets"]

    def move_to(lsn):
        return http.patch(path, json={"offsets": [stored | {"offset": {"lsn": lsn}}]}).status_code

    database.run("insert into orders values (2, 'skipped')")
    now = int(database.value("select pg_current_wal_insert_lsn() - '0/0'"))
    assert list(map(move_to, (stored["offset"]["lsn"] - 1, 1 << 60, now))) == [400, 400, 200]
    worker.connect.resume_connector(name)
    assert worker.equal_tables(name, database)["orders"].copies == 2

    worker.connect.stop_connector(name)
    assert (http.delete(path).status_code, http.get(path).json()) == (200, {"offsets": []})
    assert not database.value("select count(*) from pg_replication_slots where slot_name = %s", [name])
    database.run("insert into orders values (3, 'with no slot')")
    worker.connect.resume_connector(name)
    assert worker.equal_tables(name, database)["orders"].rows == 3


def test_a_table_moves_between_pipelines_and_keeps_its_lake_table(worker, database):
    first = worker.create(database, table_include_list="public.people,public.ord.*")
    second = worker.create(database, name=f"{first}-b", table_include_list="public.none.*", snapshot_mode="no_data")
    path = worker.equal_tables(first, database)["orders"].path
    worker.equal_tables(second, database)
    assert sorted(database.made_objects()) == [first, first, f"{first}_b", f"{first}_b"]
    assert "choose with --pipeline" in worker.cli("tables", "pause", "public.orders").stderr

    database.run("alter table orders rename to orders_renamed")
    for origin, heir in ((first, second), (second, first)):
        worker.equal_tables(origin, database)
        worker.must("tables", "move", "public.orders_renamed", "--to", heir)
        database.run("insert into orders_renamed select max(id) + 1 from orders_renamed")
        assert worker.equal_tables(heir, database)["orders_renamed"].path == path
        assert "orders_renamed" not in worker.equal_tables(origin, database)
    worker.must("tables", "move", "public.orders_renamed", "--to", first)
    assert "Removed from the tables of its settings: public.orders_renamed" in worker.must(
        "status", "--pipeline", second
    )
    worker.http.patch(f"/connectors/{first}/config", json={"column.exclude.list": "public.people.name"})
    assert "private column name" in worker.cli("tables", "move", "public.people", "--to", second).stderr
    assert worker.must("wait").count("The lake has everything of") == 2
    assert "equal, 3 rows" in worker.must("verify", "--pipeline", first)


def test_a_reset_in_the_middle_of_a_move_does_not_strand_the_table(worker, database):
    first = worker.create(database)
    second = worker.create(database, name=f"{first}-b", table_include_list="public.none.*")
    worker.equal_tables(first, database)
    worker.connect.pause_connector(second)
    worker.must("tables", "move", "public.orders", "--to", second)
    worker.connect.stop_connector(second)
    assert worker.http.delete(f"/connectors/{second}/offsets").status_code == 200
    worker.connect.resume_connector(second)
    assert "orders" in worker.equal_tables(second, database)


def test_a_failed_task_has_a_trace_and_recovers(worker, database):
    database.run("create table log (n int)")
    name = worker.create(database, schema_include_list="public")
    eventually(lambda: worker.states(name) == ("RUNNING", ["RUNNING", "RUNNING", "FAILED"]))
    assert "REPLICA IDENTITY FULL" in worker.connect.get_connector_task_status(name, 2)["trace"]
    database.run("alter table log replica identity full")
    worker.connect.restart_connector_task(name, 2)
    assert len(worker.equal_tables(name, database)) == 3
    assert worker.http.get(f"/connectors/{name}/tasks/3/status").status_code == 404


def test_a_connector_whose_secret_is_gone_fails_alone_and_keeps_its_slot_in_sight(worker, database):
    name = worker.create(database)
    worker.equal_tables(name, database)
    (worker.secrets / f"{name}.properties").unlink()
    worker.connect.restart_connector(name)
    assert "Cannot read" in worker.connect.get_connector_status(name)["connector"]["trace"]
    assert worker.http.delete(f"/connectors/{name}").status_code == 409
    assert worker.http.get("/health").status_code == 200
    worker.config(database)
    worker.connect.resume_connector(name)
    assert worker.equal_tables(name, database)["orders"].copies == 1


def test_deleting_a_connector_that_never_got_to_its_first_cut_frees_its_slot_and_no_other(worker, database):
    Topics(Cluster(worker.kafka)).ensure([f"{database.name}.public.orders"], 1, COMPACTED_CONFIG)
    name = worker.create(database)
    eventually(lambda: "set it to delete" in worker.connect.get_connector_status(name)["connector"].get("trace", ""))
    assert database.made_objects() == [name, name]
    worker.connect.delete_connector(name)
    assert database.made_objects() == []

    database.run("select pg_create_logical_replication_slot('theirs', 'pgoutput')")
    config = worker.config(database, slot_name="theirs")
    assert "adopt_slot" in worker.errors(config)["slot.name"]
    config["adopt_slot"] = True
    worker.connect.create_connector({"name": name, "config": config, "initial_state": "STOPPED"})
    worker.connect.delete_connector(name)
    assert database.made_objects() == ["theirs"]


def test_validation_names_each_key_and_its_remedy(worker, database):
    def errors(**keys):
        return worker.errors(worker.config(database, **keys))

    assert errors() == {}
    found = errors(
        transforms="unwrap", table_includ_list="x", snapshot_mode="always", slot_name="A", database_user=None
    )
    assert found.keys() == {"transforms", "table.includ.list", "snapshot.mode", "slot.name", "database.user"}
    assert "did you mean table.include.list?" in found["table.includ.list"]
    assert "no regular expression" in errors(column_exclude_list="(")["column.exclude.list"]
    assert "did you mean public.orders?" in errors(table_include_list="public.ordrs")["table.include.list"]
    assert "column.exclude.list" in errors(column_blacklist="x")["column.blacklist"]
    assert "did you mean public.people.name?" in str(errors(column_exclude_list="public.people.nam"))
    assert "does not exist" in str(errors(database_dbname="typo"))

    topic, kafka = f"{database.name}-theirs.public.orders", Cluster(worker.kafka)
    Topics(kafka).ensure([topic], 1, COPY_CONFIG)
    (producer := Producer(client_config(kafka))).produce(topic, b"{}")
    producer.flush()
    assert "another program's messages" in errors(topic_prefix=f"{database.name}-theirs")["topic.prefix"]
    name = worker.create(database)
    worker.equal_tables(name, database)
    twin = errors(name="twin", slot_name=name, publication_name=name, database_hostname="localhost")
    assert twin.keys() == {"slot.name", "publication.name"}

    def patch(columns):
        return worker.http.patch(f"/connectors/{name}/config", json={"column.exclude.list": columns}).status_code

    assert list(map(patch, ("public.people.emial", r"public.people.nam{1,2}e,public.orders.not{1\,2}e"))) == [400, 200]


def test_secrets_are_references_that_the_operator_allows_and_show_nowhere(worker, database, tmp_path):
    def error(reference, key="database.password"):
        return worker.errors(worker.config(database) | {key: reference})[key]

    (outside := tmp_path / "password").write_text(database.password)
    (link := worker.secrets / "link").symlink_to(outside)
    assert "in place of the secret" in error("sesame")
    assert "kafka_options" in error("password=sesame", "producer.override.sasl.jaas.config")
    assert "secret_variables" in error("${env:PGPASSWORD}")
    for path in (outside, link, worker.secrets / ".." / "run.log"):
        assert "secret_folders" in error(f"${{file:{path}}}")
    assert "takes no reference" in error("${env:SHOP_PASSWORD}", "database.user")
    # The worker's PGPASSWORD is this role's.
    assert "asks for a password" in str(worker.errors(worker.config(worker.database, database_password=None)))
    refused = worker.http.post("/connectors", json={"name": "x", "config": {"database.password": "sesame"}})
    assert (refused.status_code, "sesame" in refused.text) == (400, False)

    worker.database.run(TABLES)
    names = [worker.create(database), worker.create(worker.database, database_password="${env:SHOP_PASSWORD}")]
    for name, source in zip(names, (database, worker.database), strict=True):
        assert len(worker.equal_tables(name, source)) == 2
    logs = "".join(path.read_text() for path in worker.home.rglob("*.log"))
    answers = "".join(
        worker.http.get(path).text for path in ("/connectors?expand=info&expand=status", "/status", "/metrics")
    )
    stored = b"".join(all_bytes(worker.kafka, name) for name in (*names, worker.name))
    assert b"${env:SHOP_PASSWORD}" in stored
    for secret in (database.password, worker.database.password, "sesame"):
        assert secret not in logs + answers and secret.encode() not in stored
    lines = list(map(json.loads, worker.log.read_text().splitlines()))
    assert {"pipeline": names[0], "level": "INFO"}.items() <= next(
        each for each in lines if each.get("pipeline") == names[0]
    ).items()


def test_the_api_needs_its_login_and_answers_no_other_site(running):
    http, own = running.http, f"http://{running.address}"

    def status(path="/connectors", **headers):
        return http.get(path, headers={name.replace("_", "-"): value for name, value in headers.items()}).status_code

    assert [http.get(path, auth=None).status_code for path in ("/connectors", "/metrics", "/ui/", "/health")] == [
        401
    ] * 3 + [200]
    assert http.get("/connectors", auth=("walbrook", "wrong")).status_code == 401
    assert "api_password" in walbrook("status", "--url", own).stderr
    assert [status(Origin=origin) for origin in (own, "null", "http://127.0.0.1:1", "http://other.example")] == [
        200
    ] + [403] * 3
    assert [status(Host=host) for host in ("localhost:1", "rebound.example", "127.0.0.1.rebound.example:1")] == [
        200,
        403,
        403,
    ]
    assert [status(path, Sec_Fetch_Site="cross-site") for path in ("/connectors", "/ui/")] == [403, 200]
    for content in (b" " * (1 << 20), iter([b" " * (1 << 10)] * 300)):
        assert (
            http.post("/connectors", content=content, headers={"Content-Type": "application/json"}).status_code == 413
        )
    assert "Content-Type" in http.post("/connectors", data={"name": "x"}).json()["message"]


def test_a_connector_that_is_made_again_keeps_out_what_it_did(worker, database):
    name = worker.create(database)
    worker.equal_tables(name, database)
    worker.must("tables", "set", "orders", "--exclude", "note")
    worker.must("tables", "remove", "people")
    worker.connect.delete_connector(name)
    client = worker.client_of(worker.create(database))
    wait_for_lake(client, 600)
    assert {table.table: table.settings for table in client.pipeline().tables} == {"orders": {"exclude": ["note"]}}


def test_no_slot_is_forgotten_by_a_start_without_its_source_or_by_an_offline_drop(database, new_pipeline):
    database.run(TABLES)
    pipeline, name = new_pipeline("public.orders", "--secret-variables", "SHOP", kafka=None), f"{database.name}-b"
    pipeline.start("produce", env=os.environ | {"SHOP": database.password})
    pipeline.client.request("POST", "/connectors", {"name": name, "config": database.connector_config("people")})
    eventually(lambda: len(database.made_objects()) == 4)
    pipeline.stop()
    forgetful = walbrook(
        "produce", "--name", pipeline.name, "--state", pipeline.home / "state", "--listen", pipeline.address
    )
    assert (forgetful.returncode, "give its --source" in forgetful.stderr) == (2, True)
    answers = [walbrook("drop", *pipeline.flags, "--yes", "--name", each) for each in (pipeline.name, name, "other")]
    assert [each.returncode for each in answers] == [2, 2, 0], [each.stderr for each in answers]
    assert answers[2].stdout.startswith("Nothing is left")
    assert len(database.made_objects()) == 4 and (pipeline.home / "state/kafka/data").exists()
