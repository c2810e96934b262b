"""Drives Walbrook as its users do, through the command. Frequent calls use its client, to spare a process."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from infra.processes import free_port
from schemas.errors import UnreachableError
from schemas.names import display_name
from schemas.settings import Settings
from tests.support.lake import LakeRows, SourceRows
from walbrook import verify
from walbrook.client import Client
from walbrook.commands.wait import wait_for_lake

WALBROOK = str(Path(sys.executable).with_name("walbrook"))
# Only a failing test waits this long.
PATIENCE = 600


def walbrook(*arguments, program=WALBROOK, **options):
    options.setdefault("input", "")
    return subprocess.run([program, *map(str, arguments)], capture_output=True, text=True, **options)


def eventually(condition, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"line {condition.__code__.co_firstlineno} did not come true in {seconds} s"
        time.sleep(0.1)
    return result


class Pipeline:
    def __init__(self, database, kafka, home, tables, *flags):
        self.database, self.home, self.lake, self.log = database, home, home / "lake", home / "run.log"
        self.name, self.address = database.name, f"127.0.0.1:{free_port()}"
        self.flags = ["--source", database.dsn, "--lake", str(self.lake), "--tables", tables, "--name", self.name]
        self.flags += ["--state", str(home / "state"), "--listen", self.address, *map(str, flags)]
        self.flags += ["--kafka", kafka] if kafka else []
        self.process = self.storage = None
        self.client = Client(Settings(), self.address)
        self._groups = []

    def spawn(self, command, env=None):
        """In a process group of its own, which `close` ends."""
        with self.log.open("ab") as log:
            process = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True, cwd=self.home, env=env)
        self._groups.append(process)
        return process

    def start(self, command="run", program=WALBROOK, env=None):
        self.process = self.spawn([program, command, *self.flags], env)

        def is_up():
            assert self.process.poll() is None, self.log.read_text()
            with suppress(UnreachableError):
                return self.client.status()

        eventually(is_up)
        return self

    def stop(self):
        self.process.terminate()
        assert self.process.wait(PATIENCE) == 0, self.log.read_text()

    def close(self):
        for process in self._groups:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        self._groups.clear()

    def cli(self, *arguments, **options):
        return walbrook(*arguments, "--url", f"http://{self.address}", **options)

    def must(self, *arguments):
        done = self.cli(*arguments)
        assert done.returncode == 0, f"{done.stderr}\n{self.log.read_text()[-3000:]}"
        return done.stdout

    def wait(self):
        wait_for_lake(self.client, PATIENCE)

    def settle(self):
        """Like `wait`, where some tables may be stopped."""
        done = self.cli("wait", "--timeout", PATIENCE)
        assert done.returncode in (0, 1) and "still behind" not in done.stderr, done.stderr
        return done

    def verify(self, tables=(), **options):
        return verify(tables, url=self.address, timeout=PATIENCE, **options)

    def change_tables(self, action, patterns):
        self.client.request("POST", f"/tables/{action}", {"tables": patterns})

    def status(self):
        return self.client.request("GET", "/status")["pipelines"][0]

    def tables(self):
        return {(table["schema"], table["table"]): table for table in self.status()["tables"] if not table["branch"]}

    def difference(self, table):
        if table["state"] != "STREAMING":
            return f"{display_name(table['schema'], table['table'])} is {table['state']}: {table['error']}"
        source = SourceRows.read(self.database.connection, table["schema"], table["table"])
        return LakeRows(table["path"], storage=self.storage).difference_from(source)

    def assert_equal(self, schema):
        """Waits, and compares every table of the schema. Gives their status by name."""
        self.wait()
        known, names = self.tables(), self.database.tables_in(schema)
        assert names
        assert {name: self.difference(known[schema, name]) for name in names} == dict.fromkeys(names)
        return {name: known[schema, name] for name in names}
