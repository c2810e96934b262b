"""Three brokers behind TLS, SCRAM and just the documented ACLs, and PostgreSQL behind TLS."""

import re
import shutil
import signal
import socket
import subprocess
from contextlib import ExitStack, closing
from pathlib import Path

import trustme
from confluent_kafka.admin import (
    AclBinding,
    AclOperation,
    AclPermissionType,
    AdminClient,
    NewTopic,
    ResourcePatternType,
    ResourceType,
    ScramCredentialInfo,
    ScramMechanism,
    UserScramCredentialUpsertion,
)
from cryptography.hazmat.primitives import serialization

from infra.jars import KAFKA, resolve
from infra.java import find_java
from infra.processes import LOOPBACK, Child, free_port
from producer.topics import Topics
from schemas.kafka import Cluster, client_config, list_topics
from schemas.settings import Settings
from tests.support.database import Database
from tests.support.pipeline import eventually, walbrook
from tests.support.server import Server

PASSWORD = 'sesame"\\,é'
DOCS = Path(__file__).parent.parent.parent / "docs/security.md"


def pem_of(authority, name):
    """Its key, in the form that Java reads too, and its certificate."""
    issued = authority.issue_cert(name)
    key = serialization.load_pem_private_key(issued.private_key_pem.bytes(), None)
    pkcs8 = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    return pkcs8, issued.cert_chain_pems[0].bytes()


class Brokers:
    def __init__(self, stack, home, authority):
        self.home, self.children = home, []
        authority.cert_pem.write_to_path(home / "ca.pem")
        (home / "broker.pem").write_bytes(b"".join(pem_of(authority, LOOPBACK)))
        controller, ports = free_port(), [(free_port(), free_port()) for _ in range(3)]
        java = [find_java(), "-Xmx512m", "-XX:+UseSerialGC", "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn"]
        java += ["-cp", f"{resolve(KAFKA, Settings(), print)}/*"]
        for number, (plain, secure) in enumerate(ports):
            listeners = f"PLAINTEXT://{LOOPBACK}:{plain},SASL_SSL://{LOOPBACK}:{secure}"
            (properties := home / f"{number}.properties").write_text(
                f"""node.id={number}
                process.roles=broker{",controller" * (number == 0)}
                listeners={listeners}{f",CONTROLLER://{LOOPBACK}:{controller}" * (number == 0)}
                listener.security.protocol.map=PLAINTEXT:PLAINTEXT,SASL_SSL:SASL_SSL,CONTROLLER:PLAINTEXT
                controller.listener.names=CONTROLLER
                controller.quorum.voters=0@{LOOPBACK}:{controller}
                log.dirs={home}/data-{number}
                log.cleaner.dedupe.buffer.size=16000000
                broker.heartbeat.interval.ms=500
                broker.session.timeout.ms=6000
                auto.create.topics.enable=false
                offsets.topic.num.partitions=1
                transaction.state.log.num.partitions=1
                authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer
                super.users=User:ANONYMOUS
                sasl.enabled.mechanisms=SCRAM-SHA-512
                listener.name.sasl_ssl.scram-sha-512.sasl.jaas.config=\
                    org.apache.kafka.common.security.scram.ScramLoginModule required;
                listener.name.sasl_ssl.ssl.client.auth=required
                ssl.keystore.type=PEM
                ssl.keystore.location={home}/broker.pem
                ssl.truststore.type=PEM
                ssl.truststore.location={home}/ca.pem
                """
            )
            tool = [
                "kafka.tools.StorageTool",
                "format",
                "--cluster-id=V2FsYnJvb2stdGVzdHMtMQ",
                f"--config={properties}",
            ]
            subprocess.run([*java, *tool], check=True, capture_output=True)
            child = Child("Kafka", [*java, "kafka.Kafka", properties], home / f"{number}.txt", signal.SIGKILL)
            self.children.append(stack.enter_context(closing(child)))
        for child, (_, secure) in zip(self.children, ports, strict=True):
            child.wait_until(lambda: socket.socket().connect_ex((LOOPBACK, secure)) == 0)  # noqa: B023
        self.inside, self.address = Cluster(f"{LOOPBACK}:{ports[0][0]}"), f"{LOOPBACK}:{ports[0][1]}"
        self.admin = AdminClient(client_config(self.inside))
        eventually(lambda: len(self.admin.list_topics(timeout=60).brokers) == 3)
        login = UserScramCredentialUpsertion(
            "cdc", ScramCredentialInfo(ScramMechanism.SCRAM_SHA_512, 4096), PASSWORD.encode()
        )
        self.admin.alter_user_scram_credentials([login])["cdc"].result()

    def grant_documented_acls(self, name):
        rows = re.findall(r"^\| (Topic|Group|TransactionalId) \| `NAME` \| (.+?) \|", DOCS.read_text(), re.MULTILINE)

        def constant(words):
            return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", words).upper()

        bindings = [
            AclBinding(
                ResourceType[constant(kind)],
                name,
                ResourcePatternType.PREFIXED,
                "User:cdc",
                "*",
                AclOperation[constant(operation)],
                AclPermissionType.ALLOW,
            )
            for kind, operations in rows
            for operation in operations.split(", ")
        ]
        for granted in self.admin.create_acls(bindings).values():
            granted.result()


def require_tls(server, authority):
    for name, content in zip(("server.key", "server.crt"), pem_of(authority, LOOPBACK), strict=True):
        (server.data / name).write_bytes(content)
    (server.data / "pg_hba.conf").write_text("hostssl all all all scram-sha-256\n")
    with (server.data / "postgresql.conf").open("a") as settings:
        settings.write("ssl = on\n")
    server.stop()
    (server.data / "server.key").chmod(0o600)
    server.restore(Path(shutil.copytree(server.data, server.home / "copy")))  # for the owner of its files
    server.start()


def test_tls_scram_acls_replicas_and_a_broker_that_dies(new_pipeline, tmp_path, tmp_path_factory):
    with ExitStack() as stack:
        authority = trustme.CA()
        brokers = Brokers(stack, tmp_path_factory.mktemp("brokers"), authority)
        server = stack.enter_context(closing(Server()))
        require_tls(server, authority)
        database = Database(server.dsn)
        database.run("create table t (id serial primary key); create table premade (id int primary key)")
        database.run("insert into t default values; insert into premade values (1)")
        name, ca = database.name, brokers.home / "ca.pem"

        for file, content in zip(("client.key", "client.crt"), pem_of(authority, "cdc"), strict=True):
            (tmp_path / file).write_bytes(content)
        (tmp_path / "password").write_text(f"{PASSWORD}\n")
        (tmp_path / "walbrook.toml").write_text(
            f"""[kafka_options]
                security.protocol = "SASL_SSL"
                sasl.mechanism = "SCRAM-SHA-512"
                sasl.username = "cdc"
                sasl.password = "${{file:password}}"
                "ssl.ca.location" = "{ca}"
                "ssl.certificate.location" = "client.crt"
                "ssl.key.location" = "client.key"
                "linger.ms" = 5"""
        )
        source = f"{database.dsn}?sslmode=verify-full&sslrootcert={ca}"
        pipeline = new_pipeline("public.*", "--source", source, kafka=brokers.address, source=database)

        def refusal(*flags):
            done = walbrook("produce", *pipeline.flags, *flags, cwd=tmp_path)
            assert "sesame" not in done.stderr
            return f"{done.returncode} {done.stderr.splitlines()[-1]}"

        trustme.CA().cert_pem.write_to_path(stranger := tmp_path / "stranger.pem")
        assert "certificate verify failed" in refusal("--source", source.replace(str(ca), str(stranger)))
        assert re.match(
            "2 .*certificate", refusal("--kafka-options", f"security.protocol=SSL,ssl.ca.location={stranger}")
        )
        assert re.match("2 .*No such configuration property", refusal("--kafka-options", "sasl.pasword=sesame"))
        assert re.match("2 Kafka refuses", refusal())
        (tmp_path / "password").write_text("wrong-sesame")
        assert re.match("2 .*authentication", refusal())
        (tmp_path / "password").write_text(f"{PASSWORD}\n")

        brokers.grant_documented_acls(name)
        premade = [NewTopic(f"{name}.public.premade", 2, 3), NewTopic(f"{name}.control", 1, 3)]
        for made in brokers.admin.create_topics(premade).values():
            made.result()
        assert refusal() == f"2 The topic {name}.control has cleanup.policy=delete: set it to compact."
        brokers.admin.delete_topics([f"{name}.control"])[f"{name}.control"].result()

        pipeline.start().assert_equal("public")
        topics = {key: topic for key, topic in brokers.admin.list_topics().topics.items() if key.startswith(name)}
        assert {len(each.replicas) for topic in topics.values() for each in topic.partitions.values()} == {3}
        assert len(topics[f"{name}.public.premade"].partitions) == 2
        assert Topics(brokers.inside).configs([f"{name}.public.t"])[f"{name}.public.t"]["min.insync.replicas"] == "2"

        brokers.children[2].close()
        database.run(
            "insert into t select from generate_series(1, 100); insert into premade select generate_series(2, 50)"
        )
        assert [table["copies"] for table in pipeline.assert_equal("public").values()] == [1, 1]
        assert (
            pipeline.verify().ok
            and pipeline.cli("tail", "t", "--no-follow", cwd=tmp_path).stdout.count("INSERT") == 100
        )
        assert pipeline.cli("drop", "--yes").returncode == pipeline.process.wait(60) == 0
        eventually(lambda: not [topic for topic in list_topics(brokers.inside) if topic.startswith(name)])
        assert "sesame" not in "".join(log.read_text() for log in tmp_path.rglob("*.log"))
