"""Every setting, once. Each is a flag, a `WALBROOK_*` variable and a TOML key; they win in that order."""

import ipaddress
import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import platformdirs
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    SecretStr,
    ValidationError,
)

from schemas.columns import ColumnType
from schemas.errors import UsageError, did_you_mean
from schemas.names import TablePattern, split_patterns

ENV_PREFIX = "WALBROOK_"
DEFAULT_CONFIG = Path("walbrook.toml")
_NOT_SETTINGS = {"config", "url"}


def _loopback_address(address: str) -> str:
    found = re.fullmatch(r"(localhost|[\d.]+):(\d{1,5})", address)
    if not found or not 0 < int(found[2]) < 65536:
        raise ValueError("write HOST:PORT, such as 127.0.0.1:8083")
    if found[1] != "localhost" and not ipaddress.ip_address(found[1]).is_loopback:
        raise ValueError("the API has no login, so it listens on loopback only; use 127.0.0.1")
    return address


def _like(pattern: str, remedy: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(remedy)
        return text

    return AfterValidator(check)


def _absolute_lake(lake: str) -> str:
    if not lake or "://" in lake:
        raise ValueError("give a folder on a file system")
    return str(Path(lake).expanduser().resolve())


PatternText = Annotated[str, AfterValidator(lambda text: TablePattern.parse(text).text)]
Patterns = Annotated[
    tuple[PatternText, ...], BeforeValidator(lambda value: split_patterns(value) if isinstance(value, str) else value)
]
TypeText = Annotated[str, AfterValidator(lambda text: str(ColumnType.parse(text)))]
Folder = Annotated[Path, AfterValidator(lambda path: path.expanduser().resolve())]
Name = Annotated[str, _like(r"[a-z][a-z0-9_-]{0,39}", "use up to 40 of a-z, 0-9, _ and -, starting with a letter")]
SlotName = Annotated[str, _like(r"[a-z0-9_]{1,63}", "use up to 63 of a-z, 0-9 and _")]
Brokers = Annotated[str, _like(r"[^\s,/]+:\d+(,[^\s,/]+:\d+)*", "write HOST:PORT, or several with commas between")]


class TableSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    first_copy: bool | None = Field(None, alias="copy", description="Overrides `copy` for these tables.")
    types: dict[str, TypeText] = Field({}, description="Delta types by column name, in place of the type map's.")


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, validate_default=True)

    source: SecretStr | None = Field(None, description="The PostgreSQL database, as a libpq URI or key=value string.")
    lake: Annotated[str, AfterValidator(_absolute_lake)] | None = Field(
        None, description="The folder that holds the Delta tables."
    )
    tables: Patterns = Field((), description="Tables to follow, such as 'shop.*,crm.people'.")
    kafka: Brokers | None = Field(None, description="HOST:PORT of your Kafka. Without it, a local node is started.")
    name: Name = Field("walbrook", description="The pipeline's name, which starts the names of its topics.")
    state: Folder | None = Field(
        None, description="The folder for logs and the local Kafka node. Default: one per name, in your user's state."
    )
    listen: Annotated[str, AfterValidator(_loopback_address)] = Field(
        "127.0.0.1:8083", description="The loopback address on which the other commands reach this process."
    )
    until_caught_up: bool = Field(False, description="Exit once the lake has all that was committed at the start.")
    first_copy: bool = Field(True, alias="copy", description="Copy the rows that a table has when it joins.")
    publication: str | None = Field(None, min_length=1, description="The publication. Default: the pipeline's name.")
    slot: SlotName | None = Field(None, description="The replication slot. Default: the pipeline's name.")
    set_replica_identity: bool = Field(False, description="Run the ALTER TABLE that a table with no usable key needs.")
    copy_connections: int = Field(4, ge=1, le=64, description="Connections that read one snapshot side by side.")
    max_copy_rate: Annotated[ByteSize, Field(ge=10**4)] | None = Field(
        None, description="The most that all copies together read in a second, such as 20MB. Default: no limit."
    )
    max_automatic_copy: ByteSize = Field(
        ByteSize(50 * 10**9), description="A larger table that needs a new copy waits for `tables resync`."
    )
    max_held_wal: ByteSize = Field(ByteSize(10**9), description="The most WAL that a slow lake may make the slot hold.")
    max_topic_size: Annotated[ByteSize, Field(ge=10**6)] = Field(
        ByteSize(10 * 10**9), description="Kafka drops the oldest events of a new table topic's partition past this."
    )
    lake_history: float = Field(1, ge=0.001, le=10**6, description="Hours for which old lake versions stay readable.")
    stall_timeout: float = Field(
        30, ge=2, le=3600, description="Seconds without an answer after which a connection is given up and made again."
    )
    accept_restored: Annotated[str, _like(r"[0-9A-F]+/[0-9A-F]+", "give the position that the error names")] | None = (
        Field(None, description="Go on from a restored database, by copying all again. The error gives the value.")
    )
    cut_interval: float = Field(0.2, ge=0.01, le=60, description="Seconds between cuts while changes flow.")
    cut_size: ByteSize = Field(ByteSize(32 * 10**6), description="This much from the stream ends a cut sooner.")
    partitions: int = Field(1, ge=1, le=1000, description="Partitions of each new table topic.")
    apply_threads: int = Field(4, ge=1, le=256, description="Tables that the apply job writes side by side.")
    spark_memory: Annotated[ByteSize, Field(ge=10**9)] = Field(
        ByteSize(4 * 10**9), description="The most heap that the local Spark may take."
    )
    maven_mirror: SecretStr | None = Field(
        None, description="The Maven repository for jars. Default: the mirror in ~/.m2/settings.xml, or Maven Central."
    )
    table: dict[PatternText, TableSettings] = Field({}, description="Settings of single tables (TOML only).")

    @property
    def dsn(self) -> str:
        if not self.source:
            raise UsageError("No source database: give --source postgresql://USER@HOST/DATABASE.")
        return self.source.get_secret_value()

    @property
    def lake_root(self) -> str:
        if not self.lake:
            raise UsageError("No lake: give --lake FOLDER.")
        return self.lake

    @property
    def state_folder(self) -> Path:
        return self.state or platformdirs.user_state_path("walbrook") / self.name

    @property
    def slot_name(self) -> str:
        return self.slot or self.name.replace("-", "_")

    @property
    def publication_name(self) -> str:
        return self.publication or self.name.replace("-", "_")

    def of_table(self, schema: str, table: str) -> TableSettings:
        """All sections that match the table; a later one wins."""
        first_copy, types = self.first_copy, {}
        for pattern, section in self.table.items():
            if TablePattern.parse(pattern).matches(schema, table):
                first_copy = first_copy if section.first_copy is None else section.first_copy
                types.update(section.types)
        return TableSettings(copy=first_copy, types=types)


# By the name that users type. `table` is left out: it has no form as a flag or variable.
SIMPLE_SETTINGS = {field.alias or name: field for name, field in Settings.model_fields.items() if name != "table"}


def load_settings(flags: Mapping[str, Any], config: Path | None = None) -> Settings:
    variables = {
        name.removeprefix(ENV_PREFIX).lower(): value
        for name, value in os.environ.items()
        if name.startswith(ENV_PREFIX) and value
    }
    if config is None and "config" in variables:
        config = Path(variables["config"])
    if config is None and DEFAULT_CONFIG.exists():
        config = DEFAULT_CONFIG
    values = _read_config(config) if config else {}
    values |= {name: value for name, value in variables.items() if name not in _NOT_SETTINGS}
    values |= {name: value for name, value in flags.items() if value is not None}
    try:
        return Settings.model_validate(values)
    except ValidationError as error:
        # Pydantic's own message quotes the input, which may hold a password.
        first = error.errors()[0]
        name = ".".join(str(step) for step in first["loc"] if step != "[key]" and not isinstance(step, int))
        if first["type"] != "extra_forbidden":
            raise UsageError(f"Bad setting {name}: {first['msg'].removeprefix('Value error, ')}.") from None
        known = [*SIMPLE_SETTINGS, "table"] if len(first["loc"]) == 1 else ["copy", "types"]
        where = f"{ENV_PREFIX}{name.upper()}" if name in variables else f"{name} in {config}"
        remedy = did_you_mean(str(first["loc"][-1]), known, "remove it; `walbrook run --help` lists the settings.")
        raise UsageError(f"Unknown setting {where}: {remedy}") from None


def _read_config(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UsageError(f"Cannot read {path} ({error.strerror}): correct --config.") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text: save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{path} is not valid TOML: {error}.") from None
