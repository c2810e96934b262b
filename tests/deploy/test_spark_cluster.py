"""The printed `spark-submit` line, on a standalone master with two workers."""

import os
import shlex
import signal
from contextlib import suppress

import httpx
import psutil

from infra.jars import spark_home
from infra.processes import LOOPBACK, free_port
from tests.support.pipeline import eventually, walbrook


def test_a_worker_is_killed_in_the_middle_of_a_batch(services, database, new_pipeline, tmp_path):
    database.run(
        "create table t (id int primary key, n int); insert into t select n, 0 from generate_series(1, 5000) n"
    )
    pipeline = new_pipeline("public.t").start("produce")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("PG", "WALBROOK_"))}
    environment |= {"SPARK_HOME": str(spark_home()), "SPARK_LOCAL_IP": LOOPBACK, "SPARK_SCALA_VERSION": "2.13"}

    def start(program, *flags):
        command = [spark_home() / "bin/spark-class", f"org.apache.spark.deploy.{program}", "--host", LOOPBACK]
        return pipeline.spawn([*command, "--webui-port", "0", *map(str, flags)], environment)

    port, ui_port = free_port(), free_port()
    master = f"spark://{LOOPBACK}:{port}"
    start("master.Master", "--port", port)
    workers = [
        start("worker.Worker", "--cores", 1, "--memory", "1g", "--work-dir", tmp_path / name, master) for name in "ab"
    ]
    flags = ["--kafka", services.kafka, "--lake", pipeline.lake, "--name", pipeline.name, "--spark-memory", "1GB"]
    options = f"spark.master={master},spark.ui.port={ui_port},spark.locality.wait=0,spark.ui.retainedStages=10000"
    line = walbrook("apply", *flags, "--spark-options", options, "--print-submit").stdout
    job = pipeline.spawn(shlex.split(line), environment)
    pipeline.assert_equal("public")

    api = httpx.Client(base_url=f"http://{LOOPBACK}:{ui_port}/api/v1/applications", trust_env=False, timeout=60)
    (application,) = api.get("").json()

    def executors():
        return [each for each in api.get(f"/{application['id']}/allexecutors").json() if each["id"] != "driver"]

    eventually(lambda: len(executors()) == 2)
    groups, seen = {each.pid for each in (job, *workers)}, []
    for process in psutil.process_iter():
        with suppress(psutil.NoSuchProcess, ProcessLookupError):  # Hadoop starts many that end at once
            if os.getpgid(process.pid) in groups:
                seen.append(str((process.cmdline(), process.environ())))
    assert len(seen) >= 6 and database.password not in "".join(seen)

    # Frozen first, so that it surely dies with a task of a batch in its hands.
    os.killpg(workers[0].pid, signal.SIGSTOP)
    frozen = {folder.name for folder in (tmp_path / "a" / application["id"]).iterdir()}

    # Not the executor's counters: they miss a task whose end Spark reports after the executor's.
    def frozen_tasks(status):
        stages = api.get(f"/{application['id']}/stages", params={"details": True}).json()
        tasks = [task for stage in stages for task in stage["tasks"].values()]
        return {task["taskId"] for task in tasks if task["executorId"] in frozen and task["status"] == status}

    def stuck_tasks():
        database.run("update t set n = n + 1 where id % 7 = 0")
        return pipeline.status()["lag_seconds"] > 5 and frozen_tasks("RUNNING")

    eventually(stuck_tasks)
    os.killpg(workers[0].pid, signal.SIGKILL)
    database.run("delete from t where id % 5 = 0")
    assert pipeline.assert_equal("public")["t"]["copies"] == 1
    assert job.poll() is None
    eventually(lambda: frozen_tasks("FAILED"))


def test_the_line_holds_no_secret(tmp_path):
    def line(password):
        flags = ["--kafka", "broker:9093", "--lake", tmp_path, "--source", "postgresql://me:sesame@db/shop"]
        options = f"sasl.username=me,sasl.password={password}"
        return walbrook(
            "apply", *flags, "--kafka-options", options, "--print-submit", env=os.environ | {"SECRET": "sesame"}
        )

    literal, reference = line("sesame"), line("${env:SECRET}")
    assert (literal.returncode, reference.returncode, "${env:SECRET}" in reference.stdout) == (2, 0, True)
    assert "sesame" not in literal.stdout + literal.stderr + reference.stdout
