"""Secrets that are written as `${env:NAME}`, `${file:PATH}` or `${file:PATH:KEY}`, as in Kafka Connect."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from pydantic import SecretStr

from schemas.errors import UsageError

REFERENCE = re.compile(r"\$\{(?:env:(?P<variable>\w+)|file:(?P<path>[^:}\0]+)(?::(?P<key>[^}]+))?)\}")


def resolve(text: SecretStr) -> str:
    return REFERENCE.sub(value_of, text.get_secret_value())


def resolve_all(options: Mapping[str, SecretStr]) -> dict[str, str]:
    return {name: resolve(value) for name, value in options.items()}


def value_of(reference: re.Match[str]) -> str:
    variable, path, key = reference.groups()
    if variable:
        if variable not in os.environ:
            raise UsageError(f"The variable {variable} is not set: set it, or correct {reference[0]}.")
        return os.environ[variable]
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UsageError(f"Cannot read {path} ({error.strerror}): correct {reference[0]}.") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text: save it as UTF-8.") from None
    if key is None:
        return text.rstrip("\n")
    values = re.findall(rf"^[ \t]*{re.escape(key)}[ \t]*=[ \t]*(.*)", text, re.MULTILINE)
    if not values:
        raise UsageError(f"{path} has no line {key}=VALUE: add it, or correct {reference[0]}.")
    return str(values[-1])
