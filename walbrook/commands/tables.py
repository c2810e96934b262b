"""`walbrook tables`."""

import csv
import json
import time
from typing import Annotated

import typer

from schemas.errors import UsageError, WalbrookError
from schemas.names import TablePattern, split_name, split_patterns
from schemas.settings import Settings
from schemas.status import Status, TableStatus
from schemas.table_settings import Section
from schemas.wording import counted, printable
from walbrook.client import Client
from walbrook.options import PipelineName, Url, with_settings, with_table_settings

app = typer.Typer(help="Change the tables of a running pipeline.")

_ACTIONS = {
    "remove": "Stop following these tables. Their lake tables stay.",
    "resync": "Copy these tables again, and swap each copy in.",
    "pause": "Stop writing these lake tables. Their changes wait in Kafka.",
    "resume": "Write paused tables again.",
}


_Names = Annotated[list[str], typer.Argument(metavar="TABLE...", help="schema.table or 'schema.*'")]


@app.command()
@with_settings()
@with_table_settings
def add(settings: Settings, names: _Names, section: Section, url: Url = None, pipeline: PipelineName = None) -> None:
    """Copy these tables into the lake, and follow them.

    Its settings hold from the first row on.
    """
    patterns, client = split_patterns(",".join(names)), Client(settings, url, pipeline)
    _report(patterns, [], client.request("POST", "/tables/add", {"tables": patterns, "settings": section}))


@app.command("set")
@with_settings()
@with_table_settings
def change_settings(
    settings: Settings,
    names: _Names,
    section: Section,
    unset: Annotated[
        list[str] | None, typer.Option(help="Undo what an earlier `set` or `add` gave this setting.")
    ] = None,
    url: Url = None,
    pipeline: PipelineName = None,
) -> None:
    """Change the settings of these tables, which are copied again if that is needed.

    \b
    walbrook tables set shop.people --exclude phone --hash email --where "country = 'NZ'"
    """
    patterns, undone = split_patterns(",".join(names)), split_patterns(",".join(unset or ()).replace("-", "_"))
    body = {"tables": patterns, "settings": section, "unset": undone}
    _report(patterns, [], Client(settings, url, pipeline).request("POST", "/tables/set", body))


@app.command()
@with_settings()
def touch(
    settings: Settings,
    names: _Names,
    key: Annotated[
        list[str] | None, typer.Option(help="A row's key, as a line of CSV. Give it once for each row.")
    ] = None,
    where: Annotated[str | None, typer.Option(help="A SQL condition on the rows.")] = None,
    query: Annotated[str | None, typer.Option(help="A SELECT that gives the rows' keys.")] = None,
    every_row: Annotated[bool, typer.Option("--all", help="Every row.")] = False,
    order_by: Annotated[str | None, typer.Option(help="Send the rows in the order of this column.")] = None,
    descending: Annotated[bool, typer.Option("--descending", help="Begin with its highest value.")] = False,
    wait: Annotated[bool, typer.Option(help="Return only once Kafka has them all.")] = True,
    url: Url = None,
    pipeline: PipelineName = None,
) -> None:
    """Send the present state of some rows again, as events.

    \b
    walbrook tables touch shop.orders --where "placed_at >= '2027-01-01'" --order-by placed_at --descending
    """
    if sum(map(bool, (key, where, query, every_row))) != 1:
        raise UsageError("Rows are chosen in one way: give --key, --where, --query or --all.")
    client, keys = Client(settings, url, pipeline), [next(csv.reader([each])) or [""] for each in key] if key else None
    body = {"keys": keys, "where": where, "query": query, "order_by": order_by, "descending": descending}
    touches = client.request("POST", "/tables/touch", body | {"tables": split_patterns(",".join(names))})
    while True:
        tables = [(table, touches[str(table.id)]) for table in client.pipeline().tables if str(table.id) in touches]
        left = [(table, each) for table, begun in tables for each in table.touches if each.id == begun["id"]]
        for table, each in left:
            if each.error or table.error:
                raise WalbrookError(
                    f"The touch of {table} has sent {counted(each.sent, 'row')}. {each.error or table.error}"
                )
        if not (wait and left):
            break
        time.sleep(0.1)
    for table, begun in tables:
        rows = counted(begun["rows"], "row")
        print(printable(f"{table}: {'sent' if wait else 'sending'} {rows} as touch {begun['id']}."))


def _add_command(action: str, summary: str) -> None:
    @app.command(action, help=summary)
    @with_settings()
    def change(settings: Settings, names: _Names, url: Url = None, pipeline: PipelineName = None) -> None:
        patterns, client = split_patterns(",".join(names)), Client(settings, url, pipeline)
        before = client.pipeline().tables
        _report(patterns, before, client.request("POST", f"/tables/{action}", {"tables": patterns}))


for _action in _ACTIONS.items():
    _add_command(*_action)


@app.command()
@with_settings()
def move(
    settings: Settings,
    names: _Names,
    to: Annotated[str, typer.Option(help="A pipeline of the same worker and database.")],
    url: Url = None,
    pipeline: PipelineName = None,
) -> None:
    """Hand these tables to another pipeline, which copies each and swaps the copy in."""
    patterns = split_patterns(",".join(names))
    _report(
        patterns, [], Client(settings, url, pipeline).request("POST", "/tables/move", {"tables": patterns, "to": to})
    )


def _with(table: TableStatus) -> str:
    given = ", ".join(f"{name} = {json.dumps(value, ensure_ascii=False)}" for name, value in table.settings.items())
    return given and f", with {given}"


def _report(patterns: list[str], before: list[TableStatus], answer: object) -> None:
    pipeline = Status.model_validate(answer).pipelines[0]
    after = pipeline.tables
    states = {str(table): f"is {table.state}{_with(table)}. {table.error or ''}".strip() for table in after}
    parsed = [TablePattern.parse(pattern) for pattern in patterns]
    known = (*before, *after)
    chosen = {str(table) for table in known if any(each.matches(table.schema_name, table.table) for each in parsed)}
    for name, advice in pipeline.withheld_tables.items():
        if any(each.matches(*split_name(name)) for each in parsed):
            states[name] = f"stays out. {advice}"
            chosen.add(name)
    for name in sorted(chosen):
        print(printable(f"{name} {states.get(name, 'left the pipeline; the lake is unchanged.')}"))
    if not chosen:
        print("The pipeline follows no such table now.")
