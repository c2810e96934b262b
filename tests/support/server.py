"""A PostgreSQL that a test may kill, stop, back up and restore."""

import os
import shutil
import signal
import subprocess

import psutil

from infra.postgres_server import PostgresServer, find_programs
from tests.support.pipeline import eventually


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def kill(*processes):
    for process in processes:
        if is_alive(process):
            process.kill()
    eventually(lambda: not any(map(is_alive, processes)))


class Server(PostgresServer):
    @property
    def data(self):
        return self.home / "data"

    def start(self):
        self.child.start()
        self.wait_until_ready()

    def stop(self, seconds=60):
        """As `pg_ctl stop -m fast` does."""
        self.child.process.send_signal(signal.SIGINT)
        self.child.process.wait(seconds)

    def kill(self):
        postmaster = psutil.Process(self.child.process.pid)
        postmaster.suspend()
        kill(postmaster, *postmaster.children())
        self.child.process.wait()

    def back_up(self, folder, *options):
        command = [find_programs() / "pg_basebackup", "-d", self.dsn, "-D", folder, "--checkpoint=fast", "--no-sync"]
        subprocess.run([*command, *options], check=True)
        return folder

    def restore(self, folder):
        """While it is stopped."""
        owner = self.home.stat()
        shutil.rmtree(self.data)
        shutil.copytree(folder, self.data)
        for path in (self.data, *self.data.rglob("*")):
            os.chown(path, owner.st_uid, owner.st_gid)
