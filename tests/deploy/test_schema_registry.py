"""Confluent's framing. The registry is a stand-in for its four routes; the clients are Confluent's own."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroDeserializer
from confluent_kafka.serialization import MessageField, SerializationContext

from tests.support.pipeline import eventually
from tests.support.topics import messages_in


class Registry(BaseHTTPRequestHandler):
    def _answer(self, body):
        self.send_response(self.server.status)
        self.end_headers()
        self.wfile.write(json.dumps(body if self.server.status == 200 else {"error_code": 1, "message": "no"}).encode())

    def _body(self):
        return json.loads(self.rfile.read(int(self.headers["Content-Length"])))

    def do_PUT(self):
        self._answer(self._body())

    def do_POST(self):
        schema, schemas = self._body()["schema"], self.server.schemas
        schemas += [schema] * (schema not in schemas)
        self._answer({"id": schemas.index(schema) + 1})

    def do_GET(self):
        self._answer({"schema": self.server.schemas[int(self.path.partition("?")[0].rpartition("/")[2]) - 1]})


@pytest.fixture
def registry():
    with ThreadingHTTPServer(("127.0.0.1", 0), Registry) as server:
        server.schemas, server.status = [], 200
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


def test_confluents_deserializer_and_the_lake_read_the_same_events(services, database, new_pipeline, registry):
    database.run("create table t (id int primary key, v text)")
    pipeline, url = new_pipeline("public.t").start("produce"), f"http://127.0.0.1:{registry.server_port}"
    eventually(lambda: pipeline.tables()["public", "t"]["copies"])
    database.run("insert into t values (1, 'before the registry')")
    eventually(lambda: pipeline.tables()["public", "t"]["queued_events"])
    pipeline.stop()

    pipeline.flags += ["--schema-registry", url]
    pipeline.start()
    database.run("insert into t values (2, 'framed')")
    pipeline.assert_equal("public")
    registry.status = 403
    database.run("alter table t add n int; update t set n = 7 where id = 2")
    eventually(lambda: (pipeline.status()["problem"] or {}).get("code") == "registry-refuses")
    registry.status = 200
    topic = pipeline.assert_equal("public")["t"]["topic"]

    decode = AvroDeserializer(SchemaRegistryClient({"url": url}), conf={"subject.name.strategy.type": "TOPIC"})
    _, *framed = messages_in(services.kafka, topic)
    values = [decode(each.value(), SerializationContext(topic, MessageField.VALUE))["new"] for each in framed]
    assert [(value["v"], value.get("n")) for value in values] == [("framed", None), ("framed", 7)]
    assert decode(framed[0].key(), SerializationContext(topic, MessageField.KEY))["key"]["id"] == 2
    assert pipeline.must("tail", "--no-follow").count("public.t") == 3

    # A registry that lost its data gives old ids to new schemas.
    registry.schemas.clear()
    database.run("alter table t drop v; update t set n = 8")
    eventually(lambda: "the id of an earlier one" in (pipeline.status()["error"] or ""))
