"""`walbrook drop`."""

import sys
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING, Annotated

import typer

from infra.jars import KAFKA
from infra.kafka_node import KafkaNode, cluster_at, stored_address
from schemas.errors import NotFoundError, UsageError, WalbrookError
from schemas.settings import SIMPLE_SETTINGS, Settings
from schemas.wording import printable
from walbrook.client import Client, NotRunningError
from walbrook.options import PipelineName, Url, with_settings
from walbrook.terminal import fetch_jars

if TYPE_CHECKING:
    from walbrook.removal import DropPlan


@with_settings(*SIMPLE_SETTINGS)
def drop(
    settings: Settings,
    url: Url = None,
    pipeline: PipelineName = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list what would be removed.")] = False,
) -> None:
    """Remove the slot, publication and topics. The lake stays.

    A running pipeline is stopped first. For one that is not running, give the settings that it ran with.
    """
    from walbrook.removal import DropPlan, all_removals

    client = Client(settings, url, pipeline or (settings.name if "name" in settings.model_fields_set else None))
    if pipeline:
        plan: DropPlan | None = DropPlan.model_validate(client.request("GET", "/drop"))
    else:
        plan = _plan_of_running(settings, client, is_named=url is not None)
    if plan:
        if _is_agreed(plan, yes, dry_run):
            client.request("POST", "/drop")
            print("Dropped.")
        return
    assert settings.dsn
    with ExitStack() as stack:
        node = None
        if not settings.kafka and stored_address(settings.state_folder):
            node = stack.enter_context(closing(KafkaNode(settings.state_folder, fetch_jars(KAFKA, settings))))
        address = node.address if node else settings.kafka
        removals = all_removals(settings, cluster_at(address, settings) if address else None, node)
        if _is_agreed(DropPlan.of(settings, removals), yes, dry_run):
            for removal in removals:
                removal.carry_out()
            print("Dropped.")


def _plan_of_running(settings: Settings, client: Client, *, is_named: bool) -> DropPlan | None:
    """None unless the process that answers is the pipeline that the user means."""
    from producer.postgres import public_dsn
    from walbrook.removal import DropPlan

    try:
        plan = DropPlan.model_validate(client.request("GET", "/drop"))
    except NotFoundError:
        if is_named or not settings.source:
            raise
        return None
    except NotRunningError:
        if settings.source:
            return None
        raise UsageError(
            "The pipeline is not running: give the --source, --name and --state that it ran with."
        ) from None
    differs = (settings.source and public_dsn(settings.dsn) != plan.source) or (
        settings.state and settings.state != plan.state
    )
    if differs and is_named:
        raise UsageError(f"--url is the pipeline {plan.name} of {plan.source}, which the other settings are not.")
    return None if differs else plan


def _is_agreed(plan: DropPlan, yes: bool, dry_run: bool) -> bool:
    if not plan.removals:
        print(f"Nothing is left of the pipeline {plan.name}.")
        return False
    print(printable(f"Dropping the pipeline {plan.name} of {plan.source} removes:"))
    for removal in plan.removals:
        print(printable(f"  - {removal}"))
    print("The lake stays. A later run copies every table again.")
    print(printable(f"It keeps to the tables and settings chosen by commands or SQL, unless you delete {plan.choices}"))
    if yes or dry_run:
        return not dry_run
    print("Drop it? [y/N] ", end="", flush=True)
    answer = sys.stdin.readline()
    if not answer:
        raise UsageError("Nothing was dropped, since nobody answered: give --yes.")
    if answer.strip().lower() not in ("y", "yes"):
        raise WalbrookError("Nothing was dropped.")
    return True
