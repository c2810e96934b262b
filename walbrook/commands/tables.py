"""`walbrook tables`."""

from typing import Annotated

import typer

from schemas.names import TablePattern, split_patterns
from schemas.settings import Settings
from schemas.status import Status
from walbrook.client import Client
from walbrook.options import Url, with_settings
from walbrook.terminal import printable

app = typer.Typer(help="Change the tables of a running pipeline.")

_ACTIONS = {
    "add": "Copy these tables into the lake, and follow them.",
    "remove": "Stop following these tables. Their lake tables stay.",
    "resync": "Copy these tables again, and swap each copy in.",
    "pause": "Stop writing these lake tables. Their changes wait in Kafka.",
    "resume": "Write paused tables again.",
}


def _add_command(action: str, summary: str) -> None:
    @app.command(action, help=summary)
    @with_settings()
    def change(
        settings: Settings,
        names: Annotated[list[str], typer.Argument(metavar="TABLE...", help="schema.table or 'schema.*'")],
        url: Url = None,
    ) -> None:
        patterns, client = split_patterns(",".join(names)), Client(settings, url)
        before = client.pipeline().tables
        after = Status.model_validate(client.request("POST", f"/tables/{action}", {"tables": patterns})).pipelines[0]
        states = {str(table): f"is {table.state}. {table.error or ''}".strip() for table in after.tables}
        parsed = [TablePattern.parse(pattern) for pattern in patterns]
        known = (*before, *after.tables)
        chosen = {str(table) for table in known if any(each.matches(table.schema_name, table.table) for each in parsed)}
        for name in sorted(chosen):
            print(printable(f"{name} {states.get(name, 'left the pipeline; the lake is unchanged.')}"))
        if not chosen:
            print("No table in the pipeline matches now.")


for _action in _ACTIONS.items():
    _add_command(*_action)
