"""The lake on SeaweedFS, with its tables in a Hive metastore."""

import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import closing

import pytest
from deltalake import DeltaTable
from pyarrow import fs

from infra.jars import resolve, spark_jars
from infra.processes import LOOPBACK, Child, free_port
from infra.spark import local_environment
from schemas.names import control_topic
from schemas.settings import Settings
from tests.support.pipeline import WALBROOK, eventually, walbrook
from tests.support.topics import messages_in

KEYS = {"AWS_ACCESS_KEY_ID": "tester", "AWS_SECRET_ACCESS_KEY": "sesame-of-s3", "AWS_EC2_METADATA_DISABLED": "true"}
ENVIRONMENT = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")} | KEYS
BY_NAME = """
from schemas.settings import load_settings
from spark_apply.session import defaults_for, start_session
settings = load_settings({"lake": "s3://lake", "s3_endpoint": %r, "register_tables": True})
spark = start_session("reader", defaults_for(settings))
print(sorted(each.name for each in spark.catalog.listTables("public")), spark.table("public.t").count())
"""


class Store:
    def __init__(self, home):
        ports = {
            f"{part}.port{kind}": free_port() for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
        }
        login = {"accessKey": KEYS["AWS_ACCESS_KEY_ID"], "secretKey": KEYS["AWS_SECRET_ACCESS_KEY"]}
        identity = {"name": "tester", "credentials": [login], "actions": ["Admin", "Read", "Write", "List"]}
        (home / "s3.json").write_text(json.dumps({"identities": [identity]}))
        flags = {"dir": home, "ip": LOOPBACK, "ip.bind": LOOPBACK, "s3": "true", "s3.config": home / "s3.json"}
        flags |= {"s3.port.iceberg": 0, "master.telemetry": "false", "master.volumeSizeLimitMB": 64, "volume.max": 64}
        command = ["weed", "server", *(f"-{name}={value}" for name, value in (flags | ports).items())]
        self.child = Child("SeaweedFS", command, home / "weed.log", signal.SIGKILL, cwd=home)
        self.endpoint = f"http://{LOOPBACK}:{ports['s3.port']}"
        self.child.wait_until(lambda: socket.socket().connect_ex((LOOPBACK, ports["s3.port"])) == 0)
        self.files = fs.S3FileSystem(
            access_key=login["accessKey"],
            secret_key=login["secretKey"],
            endpoint_override=self.endpoint,
            region="us-east-1",
            allow_bucket_creation=True,
        )
        self.files.create_dir("lake")
        self.options = KEYS | {"AWS_ENDPOINT_URL": self.endpoint, "AWS_REGION": "us-east-1", "AWS_ALLOW_HTTP": "true"}

    def close(self):
        self.child.close()


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    with closing(Store(tmp_path_factory.mktemp("s3"))) as made:
        yield made


def test_the_lake_on_s3_through_changes_a_rival_job_and_a_deletion(store, services, database, new_pipeline, tmp_path):
    database.run(
        """create table t (id int primary key, v text); insert into t select n, n from generate_series(1, 1000) n;
           create table "Größe 1" (id int primary key) partition by range (id);
           create table leaf partition of "Größe 1" default; insert into "Größe 1" values (1), (2)"""
    )

    def set_properties(properties):
        pipeline.client.request("POST", "/tables/set", {"tables": ["public.t"], "settings": {"properties": properties}})

    def count_acks():
        return sum(each.key().startswith(b"ack/") for each in messages_in(services.kafka, control_topic(pipeline.name)))

    metastore = f"spark.hadoop.javax.jdo.option.ConnectionURL=jdbc:derby:{tmp_path}/metastore;create=true"
    place = ["--lake", "s3a://lake/data/", "--s3-endpoint", store.endpoint]
    pipeline = new_pipeline("public.*", *place)
    pipeline.storage, plain = store.options, list(pipeline.flags)
    pipeline.flags += ["--register-tables", "--spark-options", metastore]
    path = pipeline.start(env=ENVIRONMENT).assert_equal("public")["t"]["path"]
    assert path == "s3://lake/data/public/t"
    database.run("""update t set v = 'new' where id % 3 = 0; delete from "Größe 1" where id = 1""")
    pipeline.assert_equal("public")
    first_files = DeltaTable(path, storage_options=store.options).file_uris()
    set_properties({"delta.checkpointInterval": "5"})
    database.run("alter table t add n int default 5")
    assert pipeline.assert_equal("public")["t"]["copies"] == 1 and pipeline.verify().ok

    # No lock keeps a second job out, so conditional writes must. The survivor goes past a checkpoint.
    acks = count_acks()
    rival = pipeline.spawn([WALBROOK, "apply", *plain, "--state", tmp_path / "rival"], ENVIRONMENT)
    # They collide only if they set out from the same version, so it must have opened both tables first.
    eventually(lambda: count_acks() >= acks + 2)

    def have_collided():
        database.run("insert into t select max(id) + 1 from t; update t set n = n + 1 where id < 4")
        logs = pipeline.log, tmp_path / "state" / "apply.log"
        return any("Writing the lake table failed" in log.read_text() for log in logs)

    eventually(have_collided)
    os.killpg(rival.pid, signal.SIGKILL)
    version = DeltaTable(path, storage_options=store.options).version()
    checkpoint = f"lake/data/public/t/_delta_log/{(version // 5 + 2) * 5:020}.checkpoint.parquet"
    eventually(lambda: have_collided() and store.files.get_file_info(checkpoint).is_file)
    eventually(lambda: pipeline.tables()["public", "t"]["state"] == "STREAMING")
    assert pipeline.assert_equal("public")["t"]["copies"] == 1
    set_properties(
        dict.fromkeys(("delta.deletedFileRetentionDuration", "delta.logRetentionDuration"), "interval 20 seconds")
    )
    eventually(lambda: not any(store.files.get_file_info(uri.removeprefix("s3://")).is_file for uri in first_files))

    store.files.delete_dir("lake/data/public/t")
    database.run("delete from t where id > 500")
    assert pipeline.assert_equal("public")["t"]["copies"] == 2
    pipeline.stop()
    assert "sesame" not in "".join(log.read_text() for log in tmp_path.rglob("*.log") if "metastore" not in log.parts)

    settings = Settings(lake="s3://lake", spark_options=metastore)
    jars = [resolve(each, settings, print) for each in spark_jars(settings)]
    environment = local_environment(settings, jars, tmp_path) | KEYS
    reader = subprocess.run(
        [sys.executable, "-c", BY_NAME % store.endpoint],
        env=environment,
        cwd=tmp_path,
        stdout=subprocess.PIPE,
        text=True,
    )
    assert reader.stdout.startswith("['gr__e_1_") and reader.stdout.endswith(", 't'] 500\n")


def test_a_wrong_bucket_key_or_endpoint_is_named_before_anything_is_made(store, database, new_pipeline):
    database.run("create table t (id int primary key)")

    def refusal(*flags, **variables):
        pipeline = new_pipeline("public.t", "--lake", "s3://lake", "--s3-endpoint", store.endpoint, *flags)
        done = walbrook("run", *pipeline.flags, env=ENVIRONMENT | variables)
        return f"{done.returncode} {done.stderr}"

    assert refusal("--lake", "s3://typo/data").startswith("2 There is no bucket typo")
    assert refusal(AWS_SECRET_ACCESS_KEY="wrong").startswith("2 S3 refuses")
    assert refusal("--s3-endpoint", f"http://{LOOPBACK}:{free_port()}").startswith("3 S3 does not answer")
    assert database.made_objects() == []
