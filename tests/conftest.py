import os
import re
from contextlib import ExitStack, closing

import pytest
from hypothesis import settings

from schemas.kafka import Cluster
from schemas.lsn import parse_lsn
from tests.support.database import Database
from tests.support.lake import query_lake
from tests.support.pipeline import Pipeline
from tests.support.services import start_services
from walbrook.event_feed import read_events

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=200)
settings.load_profile("seeded")

# No JVM here lives long enough to gain from the optimising compiler. Without it, the code cache is too small.
os.environ.setdefault("JAVA_TOOL_OPTIONS", "-XX:TieredStopAtLevel=1 -XX:ReservedCodeCacheSize=256m")
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"

SHARED_CONFIG = """
max_automatic_copy = "3MB"
hash_key = "a key for the tests only"

[table."*.from_now"]
copy = false

[table."*.overridden"]
types = { amount = "double", code = "short", at = "string", exact = "decimal(5,1)" }
"""


def pytest_addoption(parser):
    parser.addoption("--model-seed", type=int, default=1, help="The seed of the model test.")
    parser.addoption("--model-minutes", type=float, default=0, help="Keep the model test going for this long.")
    parser.addoption(
        "--capture-by", default="logical", help="The capture of the random faults and the model test of settings."
    )
    parser.addoption("--fault-seed", type=int, default=1, help="The seed of the random faults.")
    parser.addoption("--faults", type=int, default=0, help="Strike this many random faults, in place of each once.")
    parser.addoption("--fault-names", default="", help="Strike only the faults whose names match this.")


@pytest.fixture(scope="session")
def services(tmp_path_factory):
    with ExitStack() as stack:
        yield start_services(stack, tmp_path_factory.mktemp("services"))


@pytest.fixture
def database(services):
    with closing(Database(services.admin_dsn)) as made:
        yield made


@pytest.fixture
def new_pipeline(services, database, tmp_path):
    """For tests that stop a pipeline, or need settings of their own. Each start of Spark is slow."""
    with ExitStack() as stack:

        def make(tables, *flags, kafka=services.kafka, source=database):
            return stack.enter_context(closing(Pipeline(source, kafka, tmp_path, tables, *flags)))

        yield make


@pytest.fixture(scope="session")
def shared(services, tmp_path_factory):
    """One running pipeline, in which each test has a schema."""
    home = tmp_path_factory.mktemp("shared")
    (home / "walbrook.toml").write_text(SHARED_CONFIG)
    with closing(Database(services.admin_dsn)) as source:
        source.run("create schema idle; create table idle.t (id int primary key)")
        source.run("create table idle.from_now (id int primary key)")
        source.run(
            "create table idle.overridden (id int primary key, amount numeric, code int, at date, exact numeric)"
        )
        with closing(Pipeline(source, services.kafka, home, "idle.*", "--partitions", 2)) as pipeline:
            yield pipeline.start()


class Schema:
    def __init__(self, pipeline, name):
        self.pipeline, self.database, self.name = pipeline, pipeline.database, name

    def play(self, script):
        self.database.psql(self.name, script)

    def follow(self):
        self.pipeline.change_tables("add", f"{self.name}.*")

    def configure(self, table="t", *, unset=(), **settings):
        body = {"tables": [f"{self.name}.{table}"], "settings": settings, "unset": unset}
        self.pipeline.client.request("POST", "/tables/set", body)

    def begin_with(self, script, table="t", **settings):
        self.play(script)
        self.configure(table, **settings)
        self.follow()
        self.assert_verified()

    def assert_verified(self, script=""):
        self.play(script)
        self.pipeline.wait()
        report = self.pipeline.verify(f"{self.name}.*")
        assert report.tables and all(each.verdict == "equal" for each in report.tables), report

    def path(self, name="t"):
        return self.pipeline.lake / self.name / name

    def lake(self, query, name="t"):
        return [tuple(row.values()) for row in query_lake(self.path(name), query).to_pylist()]

    def events(self, name="t"):
        names, kafka = [f"{self.name}.{name}"], Cluster(self.pipeline.status()["kafka"])
        found = read_events(kafka, self.pipeline.name, names, from_start=True, follow=False)
        return sorted(found, key=lambda event: (parse_lsn(event["lsn"]), event["ordinal"]))

    def begin(self, script):
        self.play(script)
        self.follow()
        return self.assert_equal()

    def after(self, script):
        self.play(script)
        return self.assert_equal()

    def assert_equal(self):
        return self.pipeline.assert_equal(self.name)

    def table(self, name="t"):
        return self.pipeline.tables()[self.name, name]


@pytest.fixture
def schema(shared, request):
    yield from schema_in(shared, request)


def schema_in(shared, request):
    made = Schema(shared, re.sub(r"\W+", "_", request.node.name.removeprefix("test_").lower())[-60:].strip("_"))
    shared.database.run(f"create schema {made.name}")
    yield made
    shared.change_tables("remove", f"{made.name}.*")
