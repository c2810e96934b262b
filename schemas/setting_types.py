"""The kinds of value that settings take, each with the remedy for a bad one."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, SecretStr
from pydantic_core import ErrorDetails

from schemas.columns import ColumnType
from schemas.errors import UsageError
from schemas.names import S3_SCHEME, TablePattern, parse_regex, split_patterns, unquoted
from schemas.wording import did_you_mean

# Exactness rests on these.
_OWN_KAFKA_OPTIONS = re.compile(
    r"bootstrap\.servers|metadata\.broker\.list|group\.id|transactional\.id|enable\.idempotence|(request\.required\.)?acks"
    r"|isolation\.level|enable\.auto\.commit|auto\.offset\.reset|enable\.partition\.eof|delivery\.report\.only\.error"
    r"|allow\.auto\.create\.topics"
)


def setting_name(error: ErrorDetails) -> str:
    return ".".join(str(step) for step in error["loc"] if step != "[key]" and not isinstance(step, int))


def bad_setting(error: ErrorDetails, known: Iterable[str] = (), place: str | None = None) -> UsageError:
    """Pydantic's own message quotes the input, which may hold a password. `place` says where it was given."""
    if error["type"] == "extra_forbidden":
        remedy = did_you_mean(str(error["loc"][-1]), known, "remove it; docs/settings.md lists them all.")
        return UsageError(f"Unknown setting {place or setting_name(error)}: {remedy}")
    return UsageError(f"Bad setting {setting_name(error)}: {error['msg'].removeprefix('Value error, ')}.")


def like(pattern: str, remedy: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(remedy)
        return text

    return AfterValidator(check)


def _address(address: str) -> str:
    found = re.fullmatch(r"[A-Za-z0-9.-]+:(\d{1,5})", address)
    if not found or not 0 < int(found[1]) < 65536:
        raise ValueError("write HOST:PORT, such as 127.0.0.1:8083")
    return address.lower()


def _lake(lake: str) -> str:
    if found := re.fullmatch(r"(?i:s3a?)://([a-z0-9][a-z0-9.-]+(?:/[\w=-][\w.=-]*)*)/?", lake):
        return S3_SCHEME + found[1]
    if not lake or "://" in lake:
        raise ValueError("give a folder, or s3://BUCKET/PREFIX with only letters, digits and ._=- in the prefix")
    return str(Path(lake).expanduser().resolve())


def _from_json(given: Any) -> Any:
    try:
        return json.loads(given) if isinstance(given, str) else given
    except ValueError:
        raise ValueError("it is not a JSON object") from None


def _options(given: Any) -> Any:
    """From a TOML table, a JSON object, or `name=value` pairs with commas between."""
    if isinstance(given, str) and given.startswith("{"):
        given = _from_json(given)
    elif isinstance(given, str):
        pairs = [pair.partition("=") for pair in re.split(r",\s*(?=[A-Za-z_][\w.-]*=)", given.strip())]
        if not all(equals for _, equals, _ in pairs):
            raise ValueError("write name=value, or several with commas between")
        given = {name: value for name, _, value in pairs}
    return dict(_flattened(given, "")) if isinstance(given, Mapping) else given


def _flattened(options: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, str]]:
    """TOML reads a dotted name without quotes as nested tables."""
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value if isinstance(value, str) else json.dumps(value, default=str)


def _kafka_options(options: dict[str, SecretStr]) -> dict[str, SecretStr]:
    if own := next(filter(_OWN_KAFKA_OPTIONS.fullmatch, options), None):
        raise ValueError(f"Walbrook sets {own} itself; leave it out")
    return options


_Listed = BeforeValidator(lambda value: split_patterns(value) if isinstance(value, str) else value)
AnyCase = BeforeValidator(lambda given: given.lower() if isinstance(given, str) else given)
JsonText, Pairs = BeforeValidator(_from_json), BeforeValidator(_options)

Address = Annotated[str, AfterValidator(_address)]
Brokers = Annotated[str, like(r"[^\s,/]+:\d+(,[^\s,/]+:\d+)*", "write HOST:PORT, or several with commas between")]
ColumnNames = Annotated[
    tuple[str, ...],
    BeforeValidator(lambda value: list(map(unquoted, split_patterns(value))) if isinstance(value, str) else value),
    AfterValidator(lambda names: tuple(dict.fromkeys(names))),
]
Folder = Annotated[Path, AfterValidator(lambda path: path.expanduser().resolve())]
Folders = Annotated[tuple[Folder, ...], _Listed]
Lake = Annotated[str, AfterValidator(_lake)]
Name = Annotated[str, like(r"[a-z][a-z0-9_-]{0,39}", "use up to 40 of a-z, 0-9, _ and -, starting with a letter")]
Options = Annotated[dict[str, SecretStr], Pairs]
KafkaOptions = Annotated[Options, AfterValidator(_kafka_options)]
PatternText = Annotated[str, AfterValidator(lambda text: TablePattern.parse(text).text)]
Patterns = Annotated[tuple[PatternText, ...], _Listed]
Regexes = Annotated[tuple[Annotated[str, AfterValidator(lambda text: parse_regex(text) and text)], ...], _Listed]
SlotName = Annotated[str, like(r"[a-z0-9_]{1,63}", "use up to 63 of a-z, 0-9 and _")]
TopicPrefix = Annotated[str, like(r"[A-Za-z0-9][A-Za-z0-9._-]{0,79}", "use up to 80 of A-Z, a-z, 0-9 and ._-")]
TypeText = Annotated[str, AfterValidator(lambda text: str(ColumnType.parse(text)))]
Url = Annotated[str, like(r"https?://[^\s@]+", "write http://HOST:PORT or https://HOST:PORT, with no login in it")]
Words = Annotated[tuple[str, ...], _Listed]
