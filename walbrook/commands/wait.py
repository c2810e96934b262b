"""`walbrook wait`."""

import math
import time
from typing import Annotated

import typer

from schemas.errors import UnreachableError, WalbrookError
from schemas.lsn import Lsn, format_lsn
from schemas.settings import Settings
from walbrook.client import COMMAND_SECONDS, Client, NotRunningError
from walbrook.options import PipelineName, Url, with_settings
from walbrook.waiting import all_still_behind

_POLL_SECONDS = 0.05
# So that `walbrook run & walbrook wait` works.
_START_SECONDS = 5


@with_settings()
def wait(
    settings: Settings,
    url: Url = None,
    pipeline: PipelineName = None,
    timeout: Annotated[float | None, typer.Option(min=0, help="Give up after this many seconds.")] = None,
) -> None:
    """Wait until all that was committed before now is in the lake.

    That includes DDL and new tables. Exits 1 on a timeout, and for a stopped table once the others have caught up.
    """
    goals = wait_for_lake(Client(settings, url, pipeline), timeout)
    for name, lsn in goals.items():
        print(f"The lake has everything{f' of {name}' * (len(goals) > 1)} up to {format_lsn(lsn)}.")


def wait_for_lake(client: Client, timeout: float | None) -> dict[str, Lsn]:
    began = time.monotonic()
    deadline = began + (math.inf if timeout is None else timeout)
    goal = None
    while True:
        try:
            goal = goal or client.barrier(min(max(deadline - time.monotonic(), 1), COMMAND_SECONDS))
            behind = all_still_behind(client.status(), goal)
        except NotRunningError:
            if goal or time.monotonic() > min(began + _START_SECONDS, deadline):
                raise
        except UnreachableError:
            if time.monotonic() > deadline:
                raise
        else:
            if behind is None:
                return goal
            if time.monotonic() > deadline:
                raise WalbrookError(f"The lake is still behind after {timeout:g} s. {behind}")
        time.sleep(_POLL_SECONDS)
