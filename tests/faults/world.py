"""A bank's database, `walbrook run` with its own Kafka node, and a proxy between the two."""

import os
import random
import subprocess
import time
from contextlib import ExitStack, closing, contextmanager, suppress

import psutil
from confluent_kafka.admin import AdminClient

from infra.kafka_node import cluster_at
from schemas.errors import WalbrookError
from schemas.kafka import client_config
from schemas.settings import Settings
from tests.faults.bank import SETUP, TOTALS, Auditor, Teller, total
from tests.support.database import Database
from tests.support.pipeline import Pipeline, eventually
from tests.support.proxy import Proxy
from tests.support.server import Server, is_alive
from walbrook import verify

STALL_SECONDS = 6
_SERVER = {"logical_decoding_work_mem": "64kB", "deadlock_timeout": "100ms", "wal_sender_timeout": "5s"}
_PROGRAMS = {"kafka": "kafka.Kafka", "job": "spark_apply.job", "driver": "org.apache.spark.deploy.SparkSubmit"}


class World:
    def __init__(self, stack, home, seed, *, own_disk=False, capture="logical"):
        self.random, self.home, self.auditor = random.Random(seed), home, Auditor()
        self.server = stack.enter_context(closing(Server(_SERVER)))
        self.proxy = stack.enter_context(closing(Proxy(self.server.port)))
        self.database = Database(self.server.dsn)
        self.database.run(SETUP)
        if capture == "trigger":
            self.database.run("alter table wallets add id serial primary key")
        if own_disk:
            stack.enter_context(_small_disk(home / "lake"))
        source = self.database.dsn.replace(f":{self.server.port}/", f":{self.proxy.port}/")
        flags = [
            "--source",
            source,
            "--stall-timeout",
            STALL_SECONDS,
            "--max-copy-rate",
            "1MB",
            *("--capture", capture),
        ]
        self.pipeline = stack.enter_context(closing(Pipeline(self.database, None, home, "public.*", *flags)))
        self.tellers = [stack.enter_context(closing(Teller(self.database, self.random.random()))) for _ in range(2)]
        self.pipeline.start()
        self.check()

    @property
    def run(self):
        return psutil.Process(self.pipeline.process.pid)

    def processes(self, program):
        found = []
        for process in self.run.children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                # Between fork and exec, a child has its parent's command line.
                is_fork = _PROGRAMS[program] in psutil.Process(process.ppid()).cmdline()
                found += [process] * (_PROGRAMS[program] in process.cmdline() and is_alive(process) and not is_fork)
        return found

    def process(self, program):
        return eventually(lambda: self.processes(program))[0]

    @property
    def kafka(self):
        return AdminClient(
            client_config(cluster_at(self.pipeline.status()["kafka"], Settings(state=self.home / "state")))
        )

    def table(self, name):
        return self.pipeline.tables()["public", name]

    def folder(self, name):
        return self.pipeline.lake / "public" / name

    def copies(self):
        return {name: table["copies"] for (_, name), table in self.pipeline.tables().items()}

    def let_work(self, transfers=10):
        goal = sum(teller.transfers for teller in self.tellers) + transfers
        eventually(lambda: sum(teller.transfers for teller in self.tellers) >= goal)

    def reach(self, moment):
        """Returns at that moment, as an outsider can tell it."""
        if moment == "copy":
            self.pipeline.change_tables("resync", "public.archive")
            eventually(lambda: (self.table("archive")["copying"] or {}).get("rows"))
        elif moment == "stream":
            self.let_work(self.random.randrange(1, 30))
        else:
            # A commit writes its data files first, and its entry in the log just before the ack.
            folder = self.folder(self.random.choice(list(TOTALS)))
            folder, suffix = (folder, ".parquet") if moment == "commit" else (folder / "_delta_log", ".json")
            before, deadline = set(os.listdir(folder)), time.monotonic() + 120  # noqa: PTH208
            while not any(name.endswith(suffix) for name in set(os.listdir(folder)) - before):  # noqa: PTH208
                assert time.monotonic() < deadline
                time.sleep(0.001)

    def check(self):
        """It recovers with no help, equals the source while the tellers go on, and every version balances."""
        delays = []

        def has_recovered():
            assert self.pipeline.process.poll() is None, self.pipeline.log.read_text()[-2000:]
            try:
                report = verify(url=self.pipeline.address, timeout=30)
            except WalbrookError as error:
                delays.append(error)
                return None
            assert "different" not in [table.verdict for table in report.tables], report
            delays.append(report)
            return report.ok and len({table.lsn for table in report.tables}) == 1 and report.tables

        try:
            tables = eventually(has_recovered, 240)
        except AssertionError as error:
            raise AssertionError(f"No recovery: {delays[-1:]}") from error
        assert {table.table: table.verdict for table in tables} == dict.fromkeys(TOTALS, "equal")
        assert sum(total(each.path, "owed", each.version) for each in tables if each.table != "archive") == 0
        self.audit()
        running = [self.processes(program) for program in _PROGRAMS]
        assert list(map(len, running)) == [1, 1, 1], running

    def audit(self):
        """The tellers rest meanwhile, or on a slow machine each audit would leave more versions for the next."""
        for teller in self.tellers:
            teller.is_resting = True
        for name in TOTALS:
            self.auditor.check_every_version(name, self.folder(name))
        for teller in self.tellers:
            teller.is_resting = False

    def check_at_rest(self):
        """Without `verify`, whose word the other checks take."""
        for teller in self.tellers:
            teller.close()
        self.pipeline.assert_equal("public")
        self.audit()


@contextmanager
def _small_disk(folder):
    sudo = [] if os.geteuid() == 0 else ["sudo"]
    folder.mkdir()
    with ExitStack() as stack:
        subprocess.run([*sudo, "mount", "-t", "tmpfs", "-o", f"size=2g,uid={os.geteuid()}", "none", folder], check=True)
        stack.callback(subprocess.run, [*sudo, "umount", "--lazy", folder], check=True)
        yield
