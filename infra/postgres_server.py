"""A throwaway PostgreSQL on loopback, from the machine's own programs."""

import os
import pwd
import secrets
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from infra.processes import LOOPBACK, Child, free_port
from schemas.errors import UnreachableError, UsageError

_SETTINGS = {"listen_addresses": LOOPBACK, "unix_socket_directories": "", "wal_level": "logical", "fsync": "off"}
# Debian, Red Hat and Homebrew keep the server's programs off the PATH.
_FOLDERS = ("usr/lib/postgresql/[1-9][0-9]/bin", "usr/pgsql-[1-9][0-9]/bin", "opt/homebrew/opt/postgresql@*/bin")


def find_programs() -> Path:
    on_path = [Path(found).resolve().parent for found in [shutil.which("initdb")] if found]
    installed = [folder for pattern in _FOLDERS for folder in sorted(Path("/").glob(pattern), reverse=True)]
    for folder in [Path(os.environ["PG_BIN"])] if os.environ.get("PG_BIN") else [*on_path, *installed]:
        if (folder / "initdb").exists():
            return folder
    raise UsageError("PostgreSQL's server programs are missing: install PostgreSQL, or name their folder in PG_BIN.")


class PostgresServer:
    def __init__(self, settings: Mapping[str, str] | None = None) -> None:
        programs, password, port = find_programs(), secrets.token_hex(16), free_port()
        self.dsn = f"postgresql://postgres:{password}@{LOOPBACK}:{port}/postgres"
        with ExitStack() as stack:
            home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="walbrook-postgres-")))
            self.home, self.port, options = home, port, _as_ordinary_user(home)
            (home / "password").write_text(password)
            initdb = "-D data -U postgres -A scram-sha-256 --pwfile password -E UTF8 --locale C --no-sync"
            made = subprocess.run([programs / "initdb", *initdb.split()], capture_output=True, text=True, **options)
            if made.returncode:
                raise UnreachableError(f"initdb failed ({' '.join(made.stderr.split())}): check the installation.")
            flags = [f"--{name}={value}" for name, value in {**_SETTINGS, **(settings or {}), "port": port}.items()]
            # In a session of its own, since PostgreSQL would take Ctrl-C as an order to shut down.
            self.child = Child(
                "PostgreSQL",
                [programs / "postgres", "-D", "data", *flags],
                home / "server.log",
                signal.SIGQUIT,
                start_new_session=True,
                **options,
            )
            stack.enter_context(closing(self.child))
            self.wait_until_ready()
            self._stack = stack.pop_all()

    def wait_until_ready(self) -> None:
        probe = [str(find_programs() / "pg_isready"), "-q", "-h", LOOPBACK, "-p", str(self.port), "-U", "postgres"]
        self.child.wait_until(lambda: subprocess.run(probe).returncode == 0)

    def close(self) -> None:
        self._stack.close()


def _as_ordinary_user(home: Path) -> dict[str, Any]:
    """PostgreSQL refuses to run as root."""
    if os.geteuid() != 0:
        return {"cwd": home}
    nobody = pwd.getpwnam("nobody")
    os.chown(home, nobody.pw_uid, nobody.pw_gid)
    return {"cwd": home, "user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
