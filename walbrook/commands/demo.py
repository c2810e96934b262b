"""`walbrook demo`."""

from typing import Annotated

import typer

from schemas.settings import Settings
from walbrook.options import with_settings


@with_settings("maven_mirror")
def demo(
    settings: Settings,
    seconds: Annotated[float, typer.Option(min=1, help="How long the shop takes orders.")] = 20,
    keep: Annotated[str | None, typer.Option(metavar="FOLDER", help="Write the lake here, and leave it.")] = None,
) -> None:
    """Watch a small shop flow into a lake, on throwaway services."""
    from walbrook.demo.tour import tour

    tour(settings, seconds, keep)
