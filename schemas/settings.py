"""Every setting, once. Each is a flag, a `WALBROOK_*` variable and a TOML key; they win in that order."""

import os
import re
import socket
import tomllib
from base64 import b64encode
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import platformdirs
from pydantic import BaseModel, ByteSize, ConfigDict, Field, SecretStr, ValidationError
from pydantic.fields import FieldInfo

from schemas import setting_types as kinds
from schemas.errors import UsageError
from schemas.names import S3_SCHEME
from schemas.references import resolve
from schemas.table_settings import TABLE_SETTINGS, TableSettings
from schemas.wording import did_you_mean

ENV_PREFIX = "WALBROOK_"
DEFAULT_CONFIG = "walbrook.toml"
_NOT_SETTINGS = {"config", "url", "pipeline"}
_SHORTEST_HASH_KEY = 16


class PipelineSettings(BaseModel):
    """What is followed, and how. A connector's config may hold these too."""

    model_config = ConfigDict(extra="forbid", frozen=True, validate_default=True)

    tables: kinds.Patterns = Field(
        (), description="Tables to follow, such as 'shop.*,crm.people'. Default: those of the publication."
    )
    exclude_tables: kinds.Patterns = Field((), description="Tables that are never followed.")
    include_columns: kinds.Regexes = Field(
        (), description="Send only keys, and the columns whose schema.table.column matches one of these /regexes/."
    )
    exclude_columns: kinds.Regexes = Field(
        (), description="Never send the columns whose schema.table.column matches one of these /regexes/."
    )
    hash_key: SecretStr | None = Field(None, description="The secret of at least 16 characters behind `hash`.")
    first_copy: bool = Field(True, alias="copy", description="Copy the rows that a table has when it joins.")
    capture: Annotated[Literal["logical", "trigger"], kinds.AnyCase] = Field(
        "logical", description="How changes are found: logical (replication), or trigger where that is not to be had."
    )
    publication: str | None = Field(
        None, min_length=1, description="The publication to make or adopt. Default: the pipeline's name."
    )
    slot: kinds.SlotName | None = Field(
        None, description="The slot to make or adopt, which nothing else may read. Default: the pipeline's name."
    )
    topic_prefix: kinds.TopicPrefix | None = Field(
        None, description="Starts the name of each new table topic. Default: the pipeline's name."
    )
    set_replica_identity: bool = Field(False, description="Run the ALTER TABLE that a table with no usable key needs.")
    accept_restored: (
        Annotated[str, kinds.like(r"[0-9A-F]+/[0-9A-F]+", "give the position that the error names")] | None
    ) = Field(None, description="Go on from a restored database, by copying all again. The error gives the value.")


class TuningSettings(PipelineSettings):
    """A connector takes these from its worker, unless its config has them."""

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
    stall_timeout: float = Field(
        30,
        ge=2,
        le=3600,
        description="Seconds of silence after which a connection is made anew. It doubles while that does not help.",
    )
    cut_interval: float = Field(0.2, ge=0.01, le=60, description="Seconds between cuts while changes flow.")
    cut_size: ByteSize = Field(ByteSize(32 * 10**6), description="This much from the stream ends a cut sooner.")
    partitions: int = Field(1, ge=1, le=1000, description="Partitions of each new table topic.")
    replication_factor: int | None = Field(
        None, ge=1, le=99, description="Replicas of each new topic. Default: three, or as many as there are brokers."
    )


class Settings(TuningSettings):
    source: SecretStr | None = Field(
        None, description="The PostgreSQL database, as a libpq URI or key=value string. libpq's variables apply."
    )
    lake: kinds.Lake | None = Field(None, description="The folder for the Delta tables, or s3://BUCKET/PREFIX.")
    name: kinds.Name = Field("walbrook", description="The name of the worker and of its pipeline. It starts topics.")
    state: kinds.Folder | None = Field(
        None,
        description="The folder for logs, large open transactions and the local Kafka node. "
        "Default: ~/.local/state/walbrook/NAME.",
    )
    until_caught_up: bool = Field(False, description="Exit once the lake has all that was committed at the start.")
    log_format: Annotated[Literal["text", "json"], kinds.AnyCase] = Field(
        "text", description="The form of the log: text or json."
    )

    kafka: kinds.Brokers | None = Field(
        None, description="HOST:PORT of your Kafka, or several with commas between. Default: a local node."
    )
    kafka_options: kinds.KafkaOptions = Field({}, description="Settings for every Kafka client, by librdkafka's names.")
    schema_registry: kinds.Url | None = Field(
        None, description="The URL of a Confluent Schema Registry, whose framing the events then have."
    )
    schema_registry_options: kinds.Options = Field({}, description="Settings for confluent-kafka's registry client.")

    listen: kinds.Address = Field(
        "127.0.0.1:8083", description="The address of the API and the status page. Off loopback it needs api_password."
    )
    api_user: str = Field("walbrook", pattern=r"^[^:]+$", description="The user name of the API's login.")
    api_password: SecretStr | None = Field(None, min_length=1, description="The password of the API's login.")
    api_hosts: kinds.Words = Field((), description="Names by which the API is called, besides the machine's own.")
    api_url: kinds.Url | None = Field(
        None, description="Where a worker that stands by reaches this one. Default: by `listen` and the host name."
    )
    takeover_timeout: float = Field(
        15, ge=3, le=3600, description="Seconds of the leader's silence after which a second worker takes over."
    )
    secret_variables: kinds.Words = Field(
        (), description="The variables that a connector may name in ${env:...}, such as 'SHOP_*'."
    )
    secret_folders: kinds.Folders = Field((), description="The folders whose files a connector may name.")

    lake_history: float = Field(1, ge=0.001, le=10**6, description="Hours for which old lake versions stay readable.")
    s3_endpoint: kinds.Url | None = Field(None, description="The URL of an S3 server other than Amazon's.")
    s3_region: str | None = Field(None, description="The bucket's region. Default: AWS_REGION, or us-east-1.")
    register_tables: bool = Field(False, description="Register each lake table in Spark's catalog.")
    health_file: kinds.Folder | None = Field(
        None, description="A file that the apply job touches each second while it runs, for a health check."
    )
    apply_threads: int = Field(4, ge=1, le=256, description="Tables of a pipeline that are written side by side.")
    spark_memory: Annotated[ByteSize, Field(ge=10**9)] = Field(
        ByteSize(4 * 10**9), description="The most heap that Spark's driver may take."
    )
    spark_options: kinds.Options = Field({}, description="Settings for Spark, as with its --conf.")
    spark_kafka_options: kinds.KafkaOptions = Field(
        {}, description="Settings for Spark's Kafka client, by Java's names. It takes TLS and SASL from kafka_options."
    )
    maven_mirror: SecretStr | None = Field(
        None,
        description="The Maven repository for jars. The URL may hold a login. "
        "Default: DEFAULT_ARTIFACT_REPOSITORY, the mirror in ~/.m2/settings.xml, or Maven Central.",
    )
    table: dict[kinds.PatternText, TableSettings] = Field({}, description="Settings of single tables (TOML only).")

    @property
    def dsn(self) -> str:
        if not self.source:
            raise UsageError("No source database: give --source postgresql://USER@HOST/DATABASE.")
        return resolve(self.source)

    @property
    def hash_secret(self) -> bytes:
        secret = resolve(self.hash_key) if self.hash_key else ""
        if len(secret) < _SHORTEST_HASH_KEY:
            raise UsageError(
                f"`hash` needs a secret of {_SHORTEST_HASH_KEY} characters or more: "
                "set hash_key, say to the output of `openssl rand -hex 32`."
            )
        return secret.encode()

    @property
    def listens_on_loopback(self) -> bool:
        return bool(re.fullmatch(r"(localhost|127(\.\d+){3}):\d+", self.listen))

    @property
    def advertised_url(self) -> str:
        host, port = self.listen.split(":")
        return self.api_url or f"http://{socket.gethostname() if host == '0.0.0.0' else host}:{port}"

    @property
    def api_login(self) -> str | None:
        """As an Authorization header."""
        if self.api_password is None:
            return None
        return "Basic " + b64encode(f"{self.api_user}:{resolve(self.api_password)}".encode()).decode()

    @property
    def is_lake_on_s3(self) -> bool:
        return (self.lake or "").startswith(S3_SCHEME)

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

    @property
    def by_triggers(self) -> bool:
        return self.capture == "trigger"

    @property
    def queue_schema(self) -> str:
        return f"walbrook_queue_{self.name}"

    @property
    def table_topic_prefix(self) -> str:
        return self.topic_prefix or self.name


# By the name that users type. `table` is left out: it has no form as a flag or variable.
_FIELDS = {name: Settings.model_fields[name] for name in ("source", "lake", "kafka", "name", *Settings.model_fields)}
SIMPLE_SETTINGS = {field.alias or name: field for name, field in _FIELDS.items() if name != "table"}
APPLY_SETTINGS = (
    *("name", "log_format", "kafka", "kafka_options", "spark_kafka_options", "spark_options"),
    *("lake", "lake_history", "s3_endpoint", "s3_region", "register_tables", "health_file", "apply_threads"),
)


def describe(field: FieldInfo) -> str:
    default = field.default.human_readable(decimal=True) if isinstance(field.default, ByteSize) else field.default
    return (
        f"{field.description} Default: {str(default).lower() if default is True else default}."
        if default
        else f"{field.description}"
    )


def load_settings(flags: Mapping[str, Any], config: Path | None = None) -> Settings:
    variables = {
        name.removeprefix(ENV_PREFIX).lower(): value
        for name, value in os.environ.items()
        if name.startswith(ENV_PREFIX) and value
    }
    if config is None and "config" in variables:
        config = Path(variables["config"])
    config = config or _config_here()
    values = _read_config(config) if config else {}
    values |= {name: value for name, value in variables.items() if name not in _NOT_SETTINGS}
    values |= {name: value for name, value in flags.items() if value is not None}
    try:
        return Settings.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
    name, path = kinds.setting_name(first), first["loc"]
    is_section = first["type"] == "extra_forbidden" and len(path) == 3 and isinstance(first["input"], dict)
    if is_section and not did_you_mean(str(path[2]), TABLE_SETTINGS, "", cutoff=0.8):
        raise UsageError(f'{config} has [{name}]: put the table in quotes, as in [table."{path[1]}.{path[2]}"].')
    place = f"{ENV_PREFIX}{name.upper()}" if name in variables else f"{name} in {config}"
    raise kinds.bad_setting(first, [*SIMPLE_SETTINGS, "table"] if len(path) == 1 else TABLE_SETTINGS, place)


def _config_here() -> Path | None:
    found = sorted(Path().glob(DEFAULT_CONFIG, case_sensitive=False))
    if len(found) > 1:
        raise UsageError(f"This folder has both {found[0]} and {found[1]}: remove one, or give --config.")
    if not found and (misnamed := next(Path().glob(f"{DEFAULT_CONFIG}.txt", case_sensitive=False), None)):
        raise UsageError(f"This folder has {misnamed}: rename it to {DEFAULT_CONFIG}, or move it away.")
    return found[0] if found else None


def _read_config(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UsageError(f"Cannot read {path} ({error.strerror}): correct --config.") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text: save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        remedy = " Put text with backslashes in single quotes." * ("\\" in error.msg)
        raise UsageError(f"{path} is not valid TOML: {error}.{remedy}") from None
