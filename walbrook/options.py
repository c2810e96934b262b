"""Flags, made from the settings model."""

import inspect
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic import ByteSize
from pydantic.fields import FieldInfo

from schemas.settings import SIMPLE_SETTINGS, load_settings

type Command = Callable[..., None]
Url = Annotated[
    str | None,
    typer.Option(envvar="WALBROOK_URL", help="The running process. Default: http:// and the `listen` setting."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
_Config = Annotated[Path | None, typer.Option(help="A TOML file of settings. Default: walbrook.toml, if it is there.")]


def with_settings(*names: str) -> Callable[[Command], Command]:
    """Gives a command `--config` and a flag for each named setting, and passes it the `settings` that result."""

    def decorate(command: Command) -> Command:
        @wraps(command)
        def with_flags(**given: Any) -> None:
            flags = {name: given.pop(name) for name in names}
            # A flag given twice would silently lose its first value.
            flags["tables"] = ",".join(flags.get("tables") or ()) or None
            command(load_settings(flags, given.pop("config")), **given)

        def parameter(name: str, annotation: Any) -> inspect.Parameter:
            return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)

        _, *own = inspect.signature(command).parameters.values()
        added = [*(parameter(name, _flag(name, SIMPLE_SETTINGS[name])) for name in names), parameter("config", _Config)]
        with_flags.__signature__ = inspect.Signature([*own, *added])  # type: ignore[attr-defined]
        return with_flags

    return decorate


def _flag(name: str, field: FieldInfo) -> Any:
    default = field.default.human_readable(decimal=True) if isinstance(field.default, ByteSize) else field.default
    text = f"{field.description} Default: {default}." if default else field.description
    if field.annotation is bool:
        return Annotated[bool | None, typer.Option(help=text, show_default=False)]
    kind: Any = list[str] if name == "tables" else str
    return Annotated[kind | None, typer.Option(help=text, metavar="VALUE")]
