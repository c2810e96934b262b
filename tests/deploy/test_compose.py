"""Each service of docker-compose.yml as a local process, with its own command, environment and health check.

Host names, ports and volumes are mapped to this machine's. What the images' entry points do is done here by hand.
"""

import json
import os
import re
import subprocess
import sys
from contextlib import ExitStack, closing
from pathlib import Path

import psycopg

from infra.jars import KAFKA, resolve
from infra.java import find_java
from infra.postgres_server import PostgresServer, find_programs
from infra.processes import LOOPBACK, Child, free_port
from schemas.settings import Settings
from tests.support.lake import query_lake
from tests.support.pipeline import walbrook

ROOT = Path(__file__).parent.parent.parent
PATH = os.pathsep.join([str(Path(sys.executable).parent), str(find_programs()), os.environ["PATH"]])


def compose_config(**passwords):
    command = ["docker-compose", "--env-file", os.devnull, "config", "--format", "json"]
    return subprocess.run(command, cwd=ROOT, env={"PATH": PATH} | passwords, capture_output=True, text=True)


def test_it_has_no_default_password_and_opens_ports_on_loopback_only():
    assert "put it in .env" in compose_config().stderr
    services = json.loads(compose_config(POSTGRES_PASSWORD="sesame", WALBROOK_API_PASSWORD="x").stdout)["services"]
    assert {port["host_ip"] for service in services.values() for port in service.get("ports", ())} == {LOOPBACK}
    assert "sesame" not in str(services["apply"])


class Project:
    def __init__(self, stack, home, services):
        self._stack, self._home, self.services = stack, home, services
        self.ports = {port: free_port() for port in ("5432", "8083", "9092", "9093", "19092")}

    def local(self, name, text):
        text = re.sub(r"\b(postgres|kafka):(?=\d)|0\.0\.0\.0:(?!8083)", f"{LOOPBACK}:", text)
        text = re.sub(rf"\b({'|'.join(self.ports)})\b", lambda port: str(self.ports[port[0]]), text)
        for volume in self.services[name]["volumes"]:
            (folder := self._home / volume["source"]).mkdir(exist_ok=True)
            text = re.sub(rf"(?<!\S){volume['target']}\b", str(folder), text)
        return text

    def environment(self, name):
        """Besides the service's own, only what an image would bring."""
        kept = {
            key: os.environ[key]
            for key in ("HOME", "JAVA_HOME", "JAVA_TOOL_OPTIONS", "PYTHONPATH")
            if key in os.environ
        }
        return (
            kept
            | {"PATH": PATH}
            | {key: self.local(name, value) for key, value in self.services[name]["environment"].items()}
        )

    def is_healthy(self, name):
        _, *check = self.services[name]["healthcheck"]["test"]
        command = [self.local(name, word) for word in check]
        return subprocess.run(command, env=self.environment(name), capture_output=True).returncode == 0

    def start(self, name, command):
        assert all(map(self.is_healthy, self.services[name].get("depends_on", ()))) and not self.is_healthy(name)
        child = Child(name, command, self._home / f"{name}.log", env=self.environment(name), cwd=self._home)
        self._stack.enter_context(closing(child)).wait_until(lambda: self.is_healthy(name))


def test_a_row_flows_through_the_four_services(tmp_path):
    with ExitStack() as stack:
        settings = compose_config(POSTGRES_PASSWORD="x", WALBROOK_API_PASSWORD="x").stdout
        flags = json.loads(settings)["services"]["postgres"]["command"][2::2]
        server = stack.enter_context(
            closing(PostgresServer({"wal_level": "replica"} | dict(each.split("=") for each in flags)))
        )
        password = psycopg.conninfo.conninfo_to_dict(server.dsn)["password"]
        settings = compose_config(POSTGRES_PASSWORD=password, WALBROOK_API_PASSWORD="sesame").stdout
        project = Project(stack, tmp_path, json.loads(settings)["services"])
        project.ports["5432"], database = server.port, project.environment("postgres")["POSTGRES_DB"]
        stack.enter_context(psycopg.connect(server.dsn, autocommit=True)).execute(f"create database {database}")

        # The image's own class, which turns variables into properties and formats the disk.
        java = [
            find_java(),
            "-Xmx512m",
            "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn",
            "-cp",
            f"{resolve(KAFKA, Settings(), print)}/*",
        ]
        folders = {kind: tmp_path / f"{kind}-configs" for kind in ("default", "mounted", "final")}
        for folder in folders.values():
            folder.mkdir()
        setup = [
            "kafka.docker.KafkaDockerWrapper",
            "setup",
            *(f"--{kind}-configs-dir={path}" for kind, path in folders.items()),
        ]
        subprocess.run(
            [*java, *setup], env=project.environment("kafka") | {"CLUSTER_ID": "V2FsYnJvb2stdGVzdHMtMQ"}, check=True
        )
        project.start("kafka", [*java, "kafka.Kafka", folders["final"] / "server.properties"])

        (entry,) = re.findall(r"^ENTRYPOINT (.*)", (ROOT / "infra/Dockerfile").read_text(), re.MULTILINE)
        for name in ("producer", "apply"):
            project.start(name, [*json.loads(entry), *project.services[name]["command"]])
        source = stack.enter_context(psycopg.connect(server.dsn, dbname=database, autocommit=True))
        source.execute("create table orders (id int primary key); insert into orders values (7)")
        for command in ("wait", "verify", "status"):  # as `docker compose exec producer walbrook ...` would
            done = walbrook(command, env=project.environment("producer"))
            assert done.returncode == 0, done.stderr
        assert query_lake(tmp_path / "lake/public/orders")["id"].to_pylist() == [7]
