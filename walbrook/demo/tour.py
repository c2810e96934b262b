"""Runs `walbrook run` on the shop, shows it at work, and compares the lake with the source."""

import os
import shlex
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import psycopg
from deltalake import DeltaTable, QueryBuilder
from rich.console import Group
from rich.live import Live

from infra.jars import KAFKA, SPARK
from infra.java import find_java
from infra.postgres_server import PostgresServer, find_programs
from infra.processes import LOOPBACK, Child, free_port
from schemas.errors import UnreachableError, UsageError, WalbrookError
from schemas.names import RESCUED_COLUMN
from schemas.settings import ENV_PREFIX, Settings
from schemas.status import TableState
from walbrook.client import Client
from walbrook.commands.wait import wait_for_lake
from walbrook.demo.shop import TABLES, found_shop, trade
from walbrook.terminal import fetch_jars, headline, status_table, table_console

_WAIT_SECONDS = 300
_QUERY = "select state, count(*) as orders from t group by state"


def tour(settings: Settings, seconds: float, keep: str | None) -> None:
    assert find_java() and find_programs()
    if (
        keep
        and Path(keep).expanduser().exists()
        and (Path(keep).expanduser().is_file() or any(Path(keep).expanduser().iterdir()))
    ):
        raise UsageError(f"{keep} is not empty: give --keep a new folder.")
    for jars in (KAFKA, SPARK):
        fetch_jars(jars, settings)
    with ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="walbrook-demo-")))
        lake = Path(keep).expanduser().resolve() if keep else home / "lake"
        print("Starting a throwaway PostgreSQL, with a shop in it.", flush=True)
        dsn = stack.enter_context(closing(PostgresServer())).dsn
        found_shop(dsn)
        client, run = _start_pipeline(stack, dsn, lake, home)
        _show_trade(client, run, dsn, seconds)
        wait_for_lake(client, _WAIT_SECONDS)
        _prove_equal(dsn, lake)
        _explain_queries(lake, is_kept=bool(keep))
    print(f"Cleaned up; only the lake in {lake} stays." if keep else "Cleaned up. With --keep FOLDER the lake stays.")


def _start_pipeline(stack: ExitStack, dsn: str, lake: Path, home: Path) -> tuple[Client, Child]:
    print("Starting Kafka and Spark, as `walbrook run --source ... --lake ... --tables 'shop.*'` does.", flush=True)
    address = f"{LOOPBACK}:{free_port()}"
    flags = [f"--lake={lake}", "--tables=shop.*", f"--state={home}", f"--listen={address}"]
    # None of the user's own settings may reach this pipeline.
    environment = {name: value for name, value in os.environ.items() if not name.startswith((ENV_PREFIX, "PG"))}
    command = [sys.executable, "-P", "-m", "walbrook", "run", *flags]
    run = Child("walbrook run", command, home / "run.log", env=environment | {f"{ENV_PREFIX}SOURCE": dsn}, cwd=home)
    stack.enter_context(closing(run))
    return Client(Settings.model_validate({}), address), run


def _show_trade(client: Client, run: Child, dsn: str, seconds: float) -> None:
    console, closing_time = table_console(), threading.Event()
    deadline, is_streaming = time.monotonic() + _WAIT_SECONDS, False
    with ThreadPoolExecutor(1) as pool, Live(console=console) as live, ExitStack() as stack:
        stack.callback(closing_time.set)
        trading = pool.submit(trade, dsn, closing_time)
        while time.monotonic() < deadline and not trading.done():
            if run.process.poll() is not None:
                raise WalbrookError(f"The demo's pipeline stopped: {run.last_words}")
            with suppress(UnreachableError):
                pipeline = client.pipeline()
                live.update(Group(headline(pipeline), status_table(pipeline.tables)))
                if not is_streaming and all(table.state is TableState.STREAMING for table in pipeline.tables):
                    console.print(f"The first copy is in the lake. The shop stays open for {seconds:g} s.")
                    deadline, is_streaming = time.monotonic() + seconds, True
            time.sleep(0.25)
    trading.result()


def _prove_equal(dsn: str, lake: Path) -> None:
    print("\nThe shop has closed. Comparing every row, as PostgreSQL and the deltalake library read it:")
    with psycopg.connect(dsn) as connection:
        for name in TABLES:
            source = Counter(connection.execute(f"select * from shop.{name}"))
            reader = QueryBuilder().register("t", DeltaTable(lake / "shop" / name))
            rows = reader.execute(f"select * except ({RESCUED_COLUMN}) from t").read_all()
            if Counter(zip(*(column.to_pylist() for column in rows.columns), strict=True)) != source:
                raise WalbrookError(f"The lake's shop.{name} differs from its source: please report this.")
            print(f"  shop.{name}: {source.total():,} rows, equal")


def _explain_queries(lake: Path, *, is_kept: bool) -> None:
    orders = str(lake / "shop" / "orders")
    program = (
        "from deltalake import DeltaTable, QueryBuilder; "
        f'print(QueryBuilder().register("t", DeltaTable("{orders}")).execute("{_QUERY}").read_all())'
    )
    print(f"\nQuery the lake with any Delta reader:\n  {shlex.join([sys.executable, '-c', program])}")
    print(f"  Polars: pl.read_delta({orders!r})")
    print(f"  Spark:  spark.read.format('delta').load({orders!r})\n")
    if not is_kept and sys.stdin.isatty() and sys.stdout.isatty():
        print("Try it in another terminal. Press Enter to clean up.", end=" ", flush=True)
        sys.stdin.readline()
