"""Flags, made from the settings model."""

import inspect
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic.fields import FieldInfo

from schemas.logs import start_logging
from schemas.settings import SIMPLE_SETTINGS, describe, load_settings
from schemas.table_settings import TABLE_SETTINGS

type Command = Callable[..., None]
Url = Annotated[
    str | None,
    typer.Option(envvar="WALBROOK_URL", help="The running process. Default: http:// and the `listen` setting."),
]
PipelineName = Annotated[
    str | None, typer.Option("--pipeline", envvar="WALBROOK_PIPELINE", help="The pipeline, if the worker has several.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
_Config = Annotated[Path | None, typer.Option(help="A TOML file of settings. Default: walbrook.toml, if it is there.")]


def with_settings(*names: str) -> Callable[[Command], Command]:
    """Gives a command `--config` and a flag for each named setting, and passes it the `settings` that result."""

    def decorate(command: Command) -> Command:
        @wraps(command)
        def with_flags(**given: Any) -> None:
            settings = load_settings(_joined({name: given.pop(name) for name in names}), given.pop("config"))
            start_logging(settings)
            command(settings, **given)

        _, *own = inspect.signature(command).parameters.values()
        added = [*(_parameter(name, _flag(SIMPLE_SETTINGS[name])) for name in names), _parameter("config", _Config)]
        with_flags.__signature__ = inspect.Signature([*own, *added])  # type: ignore[attr-defined]
        return with_flags

    return decorate


def with_table_settings(command: Command) -> Command:
    """Gives a command a flag for each table setting, and passes it those that were given as `section`."""

    @wraps(command)
    def with_flags(*arguments: Any, **given: Any) -> None:
        flags = _joined({name: given.pop(name) for name in TABLE_SETTINGS})
        command(*arguments, section={name: value for name, value in flags.items() if value is not None}, **given)

    own = [each for each in inspect.signature(command).parameters.values() if each.name != "section"]
    added = [_parameter(name, _flag(field)) for name, field in TABLE_SETTINGS.items()]
    with_flags.__signature__ = inspect.Signature([*own, *added])  # type: ignore[attr-defined]
    return with_flags


def _joined(flags: dict[str, Any]) -> dict[str, Any]:
    return {
        name: (",".join(value) if value else None) if isinstance(value, list) else value
        for name, value in flags.items()
    }


def _parameter(name: str, annotation: Any) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _flag(field: FieldInfo) -> Any:
    text = describe(field)
    if field.annotation in (bool, bool | None):
        return Annotated[bool | None, typer.Option(help=text, show_default=False)]
    # A flag given twice would silently lose its first value.
    kind: Any = list[str] if isinstance(field.default, tuple | dict) or "tuple" in str(field.annotation) else str
    return Annotated[kind | None, typer.Option(help=text, metavar="VALUE")]
