"""Flags, made from the settings model."""

import inspect
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic.fields import FieldInfo

from schemas.settings import SIMPLE_SETTINGS, describe, load_settings
from walbrook.terminal import start_logging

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
            flags = {name: given.pop(name) for name in names}
            flags |= {name: ",".join(value) or None for name, value in flags.items() if isinstance(value, list)}
            settings = load_settings(flags, given.pop("config"))
            start_logging(settings)
            command(settings, **given)

        def parameter(name: str, annotation: Any) -> inspect.Parameter:
            return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)

        _, *own = inspect.signature(command).parameters.values()
        added = [*(parameter(name, _flag(SIMPLE_SETTINGS[name])) for name in names), parameter("config", _Config)]
        with_flags.__signature__ = inspect.Signature([*own, *added])  # type: ignore[attr-defined]
        return with_flags

    return decorate


def _flag(field: FieldInfo) -> Any:
    text = describe(field)
    if field.annotation is bool:
        return Annotated[bool | None, typer.Option(help=text, show_default=False)]
    # A flag given twice would silently lose its first value.
    kind: Any = list[str] if isinstance(field.default, tuple | dict) else str
    return Annotated[kind | None, typer.Option(help=text, metavar="VALUE")]
