"""`walbrook sql`."""

from typing import Annotated

import typer

from schemas.settings import Settings
from schemas.wording import printable
from walbrook.options import with_settings

app = typer.Typer(help="Let SQL in the source drive its pipelines.")


@app.command()
@with_settings("source")
def install(
    settings: Settings,
    grant: Annotated[list[str] | None, typer.Option(metavar="ROLE", help="Let this role use all of it.")] = None,
) -> None:
    """Make the schema `walbrook` in the source, or bring it up to date.

    Log in as the pipeline's role.
    """
    from walbrook.sql_control import schema

    schema.install(settings, grant or [])
    print(printable(f"The schema walbrook is installed{', and open to ' * bool(grant)}{', '.join(grant or [])}."))


@app.command()
@with_settings("source")
def uninstall(
    settings: Settings,
    discard_requests: Annotated[
        bool, typer.Option("--discard-requests", help="Also if some have not been carried out.")
    ] = False,
) -> None:
    """Remove that schema. The pipelines go on."""
    from walbrook.sql_control import schema

    was_there = schema.uninstall(settings, discards_requests=discard_requests)
    print(f"The schema walbrook {'is removed' if was_there else 'is not installed'}.")
