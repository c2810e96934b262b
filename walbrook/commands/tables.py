"""`walbrook tables`."""

from typing import Annotated

import typer

from schemas.logs import printable
from schemas.names import TablePattern, split_patterns
from schemas.settings import Settings
from schemas.status import Status, TableStatus
from walbrook.client import Client
from walbrook.options import PipelineName, Url, with_settings

app = typer.Typer(help="Change the tables of a running pipeline.")

_ACTIONS = {
    "add": "Copy these tables into the lake, and follow them.",
    "remove": "Stop following these tables. Their lake tables stay.",
    "resync": "Copy these tables again, and swap each copy in.",
    "pause": "Stop writing these lake tables. Their changes wait in Kafka.",
    "resume": "Write paused tables again.",
}


_Names = Annotated[list[str], typer.Argument(metavar="TABLE...", help="schema.table or 'schema.*'")]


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


def _report(patterns: list[str], before: list[TableStatus], answer: object) -> None:
    after = Status.model_validate(answer).pipelines[0].tables
    states = {str(table): f"is {table.state}. {table.error or ''}".strip() for table in after}
    parsed = [TablePattern.parse(pattern) for pattern in patterns]
    known = (*before, *after)
    chosen = {str(table) for table in known if any(each.matches(table.schema_name, table.table) for each in parsed)}
    for name in sorted(chosen):
        print(printable(f"{name} {states.get(name, 'left the pipeline; the lake is unchanged.')}"))
    if not chosen:
        print("No table in the pipeline matches now.")
