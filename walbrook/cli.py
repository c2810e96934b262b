"""The `walbrook` command. Commands import their heavy parts late, so that `status` answers at once."""

import gc
import re
import signal
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from schemas.errors import UsageError, WalbrookError
from schemas.wording import printable
from walbrook.commands import apply, check, demo, drop, jars, run, sql, status, tables, tail, verify, wait

app = typer.Typer(
    help="Keeps Delta Lake tables equal to PostgreSQL tables.",
    epilog="Exit status: 0 done; 1 a table is behind, stopped or different; 2 bad usage; 3 cannot reach a service.",
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
for command in (
    demo.demo,
    run.run,
    run.produce,
    apply.apply,
    check.check,
    status.status,
    wait.wait,
    verify.verify,
    verify.versions,
    tail.tail,
    drop.drop,
    jars.jars,
):
    app.command()(command)
app.add_typer(tables.app, name="tables")
app.add_typer(sql.app, name="sql")


def _show_version(wanted: bool) -> None:
    if wanted:
        print(version("walbrook"))
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_show_version, is_eager=True)
    ] = False,
) -> None:
    pass


def _interrupt(*_: object) -> None:
    """Once: a second signal must not cut the clean-up short."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    raise KeyboardInterrupt


def main() -> None:
    gc.freeze()  # or Python would search the modules for garbage as it exits
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _interrupt)
    try:
        sys.exit(app(sys.argv[1:] or ["--help"], prog_name="walbrook", standalone_mode=False))
    except typer.TyperException as error:
        # A stray word may be a connection string that lost its flag or its quotes.
        message = re.sub(r"(extra argument\S*) \(.*", r"\1", error.format_message(), flags=re.DOTALL)
        _fail(UsageError(f"{message.rstrip('.')}: see --help."))
    except WalbrookError as error:
        _fail(error)


def _fail(error: WalbrookError) -> None:
    print(printable(str(error)), file=sys.stderr)
    sys.exit(error.exit_status)
