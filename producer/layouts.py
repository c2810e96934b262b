"""Gives each shape of event its header: the schema's fingerprint, or its id in a Schema Registry."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from producer.postgres import first_line
from schemas.columns import Column, Shape
from schemas.errors import UsageError
from schemas.events import AvroSchema, Layout
from schemas.problems import Code, Problem
from schemas.references import resolve_all
from schemas.settings import Settings

if TYPE_CHECKING:
    from confluent_kafka.schema_registry import SchemaRegistryClient

_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)


def registry_client(settings: Settings) -> SchemaRegistryClient | None:
    if not settings.schema_registry:
        return None
    from confluent_kafka.schema_registry import SchemaRegistryClient  # slow to load

    given = resolve_all(settings.schema_registry_options)
    numbers = {
        name: int(value)
        for name, value in given.items()
        if value.isdecimal() and not name.startswith(("ssl", "bearer"))
    }
    try:
        return SchemaRegistryClient(
            {"timeout": settings.stall_timeout, **given, **numbers, "url": settings.schema_registry}
        )
    except (ValueError, TypeError, OSError) as error:
        raise UsageError(f"Bad schema_registry_options: {first_line(error)}.") from None


class Layouts:
    def __init__(self, settings: Settings, stored: Mapping[str, Layout]) -> None:
        self._url = settings.schema_registry
        self._registry = registry_client(settings)
        self.known = dict(stored)  # by header
        self._made: dict[tuple[str, Shape], Layout] = {}

    def of(self, topic: str, shape: Shape) -> Layout:
        if (topic, shape) not in self._made:
            self._made[topic, shape] = self._make(topic, shape)
        return self._made[topic, shape]

    def _make(self, topic: str, shape: Shape) -> Layout:
        layout = Layout.of(
            Shape(tuple(Column(c.id, c.name, c.type, hashed=c.hashed) for c in shape.columns), shape.key)
        )
        if self._registry:
            header = self._register(f"{topic}-value", layout.value_schema)
            layout = replace(layout, header=header, key_header=self._register(f"{topic}-key", layout.key_schema))
        if self.known.setdefault(layout.header, layout).value_schema != layout.value_schema:
            cause = f"The Schema Registry at {self._url} gave a new schema the id of an earlier one"
            remedy = "restore its data, or go on without schema_registry."
            raise Problem(Code.REGISTRY_REFUSES, cause, remedy).error()
        return layout

    def _register(self, subject: str, schema: AvroSchema) -> str:
        from confluent_kafka.schema_registry import Schema, SchemaRegistryError

        assert self._registry
        try:
            # The source's DDL is a fact, which a rule of compatibility could only keep from the lake.
            self._registry.set_compatibility(subject, "NONE")
            return (
                b"\0" + self._registry.register_schema(subject, Schema(json.dumps(schema), "AVRO")).to_bytes(4)
            ).hex()
        except Exception as error:  # its HTTP library's errors pass through as they are
            cause = f"The Schema Registry at {self._url} did not take {subject} ({first_line(error)})"
            if isinstance(error, SchemaRegistryError) and error.http_status_code not in _PASSING_STATUSES:
                remedy = "correct schema_registry_options, or the login's rights."
                raise Problem(Code.REGISTRY_REFUSES, cause, remedy).error() from None
            raise Problem(Code.REGISTRY_UNREACHABLE, cause, "start it, or correct schema_registry.").error() from None
