"""Two workers of one name, and an apply job apart."""

import os
import signal
from contextlib import closing

import httpx

from infra.processes import free_port
from tests.support.database import Database
from tests.support.pipeline import WALBROOK, Pipeline, eventually, walbrook


def leads(worker):
    metrics = httpx.get(f"http://{worker.address}/metrics", trust_env=False).text
    return f'walbrook_worker_leading{{worker="{worker.name}"}} 1.0' in metrics


def test_a_second_worker_stands_by_and_takes_over(services, database, new_pipeline, tmp_path_factory):
    database.run("create table t (id serial primary key); create table u (id int primary key)")
    flags = ["--takeover-timeout", 4, "--stall-timeout", 4, "--secret-variables", "SHOP"]
    environment = os.environ | {"SHOP": database.password}
    first = new_pipeline("public.t", *flags).start("produce", env=environment)
    first.spawn([WALBROOK, "apply", *first.flags])
    with closing(Pipeline(database, services.kafka, tmp_path_factory.mktemp("second"), "public.t", *flags)) as second:
        second.start("produce", env=environment)
        assert (leads(first), leads(second)) == (True, False)
        with closing(Database(services.admin_dsn)) as other:
            other.run("create table t (id int primary key)")
            mistaken = walbrook(
                "produce", *first.flags, "--listen", "127.0.0.2:" + first.address[10:], "--source", other.dsn
            )
        assert (mistaken.returncode, "another database" in mistaken.stderr) == (2, True), mistaken.stderr

        # The one that stands by passes requests on.
        name, config = f"{database.name}-u", database.connector_config("u")
        second.client.request("POST", "/connectors", {"name": name, "config": config})

        def assert_flows(worker):
            database.run("with new as (insert into t default values returning id) insert into u select id from new")
            worker.wait()
            tables = [table for each in worker.client.status().pipelines for table in each.tables]
            assert [(table.copies, worker.difference(table.model_dump())) for table in tables] == [(1, None)] * 2

        assert_flows(second)
        assert second.verify(pipeline=name).ok

        os.kill(first.process.pid, signal.SIGSTOP)
        eventually(lambda: leads(second))
        assert_flows(second)
        os.kill(first.process.pid, signal.SIGCONT)
        eventually(lambda: "Standing by" in first.log.read_text())
        assert_flows(first)

        second.close()
        eventually(lambda: leads(first))
        assert_flows(first)
        second.start("produce", env=environment)
        first.stop()
        eventually(lambda: leads(second))
        assert_flows(second)

        # The worker's own source is away, and its connector runs all the same.
        second.stop()
        second.flags += ["--source", f"postgresql://me@127.0.0.1:{free_port()}/away"]
        second.start("produce", env=environment)
        database.run("delete from u")
        second.must("wait", "--pipeline", name)
        assert second.verify(pipeline=name).ok
