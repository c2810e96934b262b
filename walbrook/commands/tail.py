"""`walbrook tail`."""

import json
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

import typer

from schemas.settings import Settings
from schemas.wording import printable
from walbrook.client import Client
from walbrook.options import AsJson, PipelineName, Url, with_settings


@with_settings("kafka", "kafka_options", "name", "state")
def tail(
    settings: Settings,
    names: Annotated[list[str] | None, typer.Argument(metavar="[TABLE]...", help="Default: every table.")] = None,
    url: Url = None,
    pipeline: PipelineName = None,
    as_json: AsJson = False,
    from_start: Annotated[bool, typer.Option("--from-start", help="Begin with the oldest event in Kafka.")] = False,
    follow: Annotated[bool, typer.Option(help="Keep waiting for new events.")] = True,
    limit: Annotated[int | None, typer.Option(min=1, help="Stop after this many events.")] = None,
) -> None:
    """Print row changes as they reach Kafka, one to a line.

    The rows of a table's copy are no events, and are not shown. With --kafka it needs no running pipeline.

    \b
    walbrook tail shop.orders --from-start --no-follow --json
    """
    from infra.kafka_node import cluster_at
    from walbrook.event_feed import read_events

    address, name = settings.kafka, pipeline or settings.name
    if url or not address:
        running = Client(settings, url, pipeline).pipeline()
        address, name = running.kafka, running.name
        settings = settings.model_copy(update={"state": Path(running.state_folder)})
    kafka = cluster_at(address, settings)
    with suppress(KeyboardInterrupt):
        for event in islice(
            read_events(kafka, name, names or [], from_start=from_start or not follow, follow=follow), limit
        ):
            print(_json(event) if as_json else printable(_sentence(event)), flush=True)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


def _sentence(event: dict[str, Any]) -> str:
    def pairs(row: dict[str, Any]) -> str:
        return " ".join(f"{name}={_json(value)}" for name, value in row.items())

    words = [event["commit_time"], event["lsn"], event["table"], event["op"].upper()]
    words += [pairs(event["old"])] if event["old"] is not None else []
    words += ["->"] if event["old"] is not None and event["new"] is not None else []
    words += [pairs(event["new"])] if event["new"] is not None else []
    words += [f"(unchanged: {', '.join(event['unchanged'])})"] if event["unchanged"] else []
    return " ".join(words)
