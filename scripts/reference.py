"""Writes the parts of the docs that follow from the code. In a page, each lies between two marks with its name."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import typer
from fastapi.routing import APIRoute
from pydantic import BaseModel

from schemas.columns import Column, ColumnType, Kind, Shape
from schemas.events import event_schema, key_schema
from schemas.settings import SIMPLE_SETTINGS, TableSettings, describe
from schemas.status import CopyStatus, PipelineStatus, TableStatus
from walbrook import cli
from walbrook.api import commands, connect, metrics, plugins
from walbrook.worker.connector_config import KEYS

DOCS = Path(__file__).parent.parent / "docs"
_MARKED = re.compile(r"(<!-- generated: (.+?) -->\n).*?(<!-- end -->)", re.DOTALL)


def _table(titles: str, rows: Iterable[Iterable[object]]) -> str:
    lines = [titles.split("|"), ["---"] * len(titles.split("|")), *rows]
    return "\n".join(f"| {' | '.join(map(_cell, line))} |" for line in lines)


def _cell(value: object) -> str:
    """Patterns and references would read as emphasis or formulas."""
    return re.sub(
        r"`.*?`|'([^' ]*\*[^' ]*)'|(\$\{\S*\})", lambda m: f"`{m[1] or m[2]}`" if m.lastindex else m[0], str(value)
    )


def _fields(model: type[BaseModel]) -> str:
    fields = model.model_fields | model.model_computed_fields
    return _table("Field|Meaning", ((f"`{field.alias or name}`", field.description) for name, field in fields.items()))


def _routes(*modules) -> str:
    routes = (each for module in modules for each in module.router.routes if isinstance(each, APIRoute))
    return _table(
        "Request|Does", ((f"`{min(r.methods)} {r.path}`", r.description) for r in routes if r.include_in_schema)
    )


def _keys() -> str:
    def meaning(key) -> str:
        choices = f" One of {', '.join(f'`{each}`' for each in key.choices)}." if key.choices else ""
        return f"{'Required. ' * key.is_required}{key.meaning}{choices}"

    shared = [name for name, key in KEYS.items() if key.setting == name != "name"]
    table = _table("Key|Meaning", ((f"`{name}`", meaning(key)) for name, key in KEYS.items() if name not in shared))
    return f"{table}\n\nThese [settings](settings.md) are keys too: {', '.join(f'`{name}`' for name in shared)}."


def _metrics() -> str:
    groups = ((metrics.OF_WORKER, "worker"), (metrics.OF_PIPELINE, "pipeline"), (metrics.OF_TABLE, "pipeline, table"))
    rows = (
        (f"`{m.name}`", ", ".join(filter(None, (labels, m.label))), m.meaning)
        for group, labels in groups
        for m in group
    )
    return _table("Metric|Labels|Meaning", rows)


def _commands(command=None, words=("walbrook",)) -> Iterator[str]:
    command = command or typer.main.get_command(cli.app)
    for name, child in getattr(command, "commands", {}).items():
        yield from _commands(child, (*words, name))
    if hasattr(command, "commands"):
        return
    arguments = [each.metavar for each in command.params if each.param_type_name == "argument"]
    options = [each for each in command.params if each.param_type_name == "option" and each.name != "config"]
    settings = [each.opts[0] for each in options if each.name in SIMPLE_SETTINGS]
    text = re.sub(r"\x08\n(.*)", r"```sh\n\1\n```", command.help)
    yield f"## {' '.join([*words, *arguments])}\n\n{text}"
    if own := [each for each in options if each.name not in SIMPLE_SETTINGS]:
        rows = (
            (f"`{'/'.join(each.opts[:1] + each.secondary_opts)}`", each.help + _default(each.default)) for each in own
        )
        yield _table("Flag|Meaning", rows)
    if settings:
        which = "Every one" if len(settings) == len(SIMPLE_SETTINGS) else ", ".join(f"`{each}`" for each in settings)
        yield f"[Settings](settings.md) as flags: {which[0].lower()}{which[1:]}."


def _default(value: object) -> str:
    return "" if value is None or isinstance(value, bool) else f" Default: {value}."


def _schemas() -> str:
    shape = Shape((Column(1, "id", ColumnType(Kind.LONG)), Column(2, "due date", ColumnType(Kind.DATE))), (1,))

    def shown(schema) -> str:
        fields = ",\n".join(f"  {json.dumps(field)}" for field in schema["fields"])
        return f'```json\n{{"type": "record", "name": "{schema["name"]}", "fields": [\n{fields}\n]}}\n```'

    return f"{shown(key_schema(shape))}\n\n{shown(event_schema(shape))}"


_PARTS: dict[str, Callable[[], str]] = {
    "settings": lambda: _table("Setting|Meaning", ((f"`{name}`", describe(f)) for name, f in SIMPLE_SETTINGS.items())),
    "table settings": lambda: _fields(TableSettings).replace("Field", "Setting", 1),
    "commands": lambda: "\n\n".join(_commands()),
    "pipeline fields": lambda: _fields(PipelineStatus),
    "table fields": lambda: _fields(TableStatus),
    "copy fields": lambda: _fields(CopyStatus),
    "connect routes": lambda: _routes(connect, plugins),
    "own routes": lambda: _routes(commands, metrics),
    "connector keys": _keys,
    "metrics": _metrics,
    "schemas": _schemas,
}


def regenerated(page: str) -> str:
    return _MARKED.sub(lambda found: f"{found[1]}{_PARTS[found[2]]()}\n{found[3]}", page)


if __name__ == "__main__":
    for path in DOCS.glob("*.md"):
        path.write_text(regenerated(path.read_text()))
