"""A connector's config, in Debezium's words where it has some, and the settings that follow from it."""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlencode

from psycopg.conninfo import conninfo_to_dict
from pydantic import SecretStr, ValidationError

from schemas.errors import UsageError
from schemas.names import TablePattern, parse_regex, split_patterns
from schemas.references import REFERENCE, value_of
from schemas.settings import PipelineSettings, Settings, TuningSettings, describe
from schemas.table_settings import TABLE_SETTINGS, Section, parse_section
from schemas.wording import did_you_mean

type Config = Mapping[str, str]

CLASSES = ("walbrook.WalbrookConnector", "io.debezium.connector.postgresql.PostgresConnector")
_SSL_MODES = ("disable", "allow", "prefer", "require", "verify-ca", "verify-full")
_LIST_ITEM = re.compile(r"(?:\\.|\{\d*,\d*\}|[^,])+")
_COPIES = {"initial": True, "when_needed": True, "no_data": False, "never": False}


@dataclass(frozen=True)
class Key:
    meaning: str
    is_required: bool = False
    choices: tuple[str, ...] = ()
    form: tuple[str, str] | None = None  # a regex, and the remedy if it does not match
    libpq: str | None = None
    setting: str | None = None
    is_secret: bool = False
    is_file: bool = False


_OWN_NAMES = ("capture", "tables", "exclude_tables", "set_replica_identity", "accept_restored")
_TUNING = [name for name in TuningSettings.model_fields if name not in PipelineSettings.model_fields]
KEYS = {
    "name": Key("The pipeline's name: up to 40 of a-z, 0-9, _ and -.", is_required=True, setting="name"),
    "connector.class": Key("Both classes are the same connector.", is_required=True, choices=CLASSES),
    "tasks.max": Key("Has no effect: each table is a task.", form=(r"[1-9]\d*", "give a number")),
    "plugin.name": Key("The output plugin.", choices=("pgoutput",)),
    "database.hostname": Key(
        "The server, or several with commas between.",
        is_required=True,
        form=(r"[\w.:-]+(,[\w.:-]+)*", "give a host name or an IP address"),
        libpq="host",
    ),
    "database.port": Key("Its port. Default: 5432.", form=(r"\d{1,5}(,\d{1,5})*", "give a number"), libpq="port"),
    "database.dbname": Key("The database.", is_required=True, libpq="dbname"),
    "database.user": Key("The role.", is_required=True, libpq="user"),
    "database.password": Key("Its password, as a reference.", libpq="password", is_secret=True),
    "database.sslmode": Key("As in libpq. Default: prefer.", choices=_SSL_MODES, libpq="sslmode"),
    "database.sslrootcert": Key("The authority's certificate, in a secret folder.", libpq="sslrootcert", is_file=True),
    "database.sslcert": Key("The client's certificate, in a secret folder.", libpq="sslcert", is_file=True),
    "database.sslkey": Key("The client's key, in a secret folder.", libpq="sslkey", is_file=True),
    "database.sslpassword": Key("That key's password, as a reference.", libpq="sslpassword", is_secret=True),
    "schema.include.list": Key("Regexes: only tables in these schemas."),
    "schema.exclude.list": Key("Regexes: no tables in these schemas."),
    "table.include.list": Key("Regexes for schema.table. Default: those of `publication.name`, or else all."),
    "table.exclude.list": Key("Regexes for schema.table: not these."),
    "column.include.list": Key("Regexes for schema.table.column: only these, and keys."),
    "column.exclude.list": Key("Regexes for schema.table.column: these never reach Kafka or the lake."),
    "slot.name": Key("The slot to make. Default: the name.", setting="slot"),
    "adopt_slot": Key("Take over a slot that exists. Its earlier reader loses its changes.", choices=("true", "false")),
    "publication.name": Key("The publication to make or adopt. Default: the name.", setting="publication"),
    "publication.autocreate.mode": Key("Only the chosen tables are published.", choices=("filtered",)),
    "topic.prefix": Key("Starts the name of each new table topic. Default: the name.", setting="topic_prefix"),
    "snapshot.mode": Key("With `no_data` or `never`, a table starts empty. Default: initial.", choices=tuple(_COPIES)),
    "hash_key": Key("The secret behind `hash`, as a reference. Default: the worker's.", is_secret=True),
    "lake_folder": Key(
        "A folder in the worker's lake, for when two databases have tables of the same name.",
        form=(r"[a-z0-9][a-z0-9_-]{0,59}", "use up to 60 of a-z, 0-9, _ and -"),
    ),
    **{name: Key(describe(Settings.model_fields[name]), setting=name) for name in (*_OWN_NAMES, *_TUNING)},
}
_TABLE_KEY = re.compile(rf"table\.(.+)\.({'|'.join(TABLE_SETTINGS)})")
_WHY_NOT = {
    r"(key|value|header)\.converter.*": "events are Avro, and the worker's schema_registry frames them",
    r"(transforms|predicates).*": "events are not transformed",
    r"(producer|consumer|admin)\.override\..*": "Kafka's clients take the worker's kafka_options",
    r"topic\.creation\..*": "new topics go by `partitions` and `replication_factor`",
    r"heartbeat\..*": "the slot moves on by itself while the tables are idle",
    r".*\.(handling|precision)\.mode|include\.unknown\.datatypes": "each type has one exact form in the lake",
    r"signal\..*|incremental\.snapshot\..*": "`walbrook tables touch` and `resync` send rows again",
    r"column\.(mask|truncate)\..*": "table.PATTERN.hash and column.exclude.list keep values private",
    r"errors\..*|skipped\.operations": "no event is ever skipped",
    r"message\.key\.columns": "a table's key is its replica identity",
    r"snapshot\.select\..*": "table.PATTERN.where chooses rows",
}
# Removing one of these would send more than before.
_RENAMED = {
    f"{kind}.{old}": f"{kind}.{new}.list"
    for kind in ("schema", "table", "column")
    for old, new in (("whitelist", "include"), ("blacklist", "exclude"))
} | {"database.server.name": "topic.prefix"}
_WORDS = {
    "give it in --source, or in PGPASSWORD": "give database.password",
    "give --capture trigger": "set capture to trigger",
    "--source": "database.*",
    "--slot": "slot.name",
    "--publication": "publication.name",
    "--tables": "table.include.list",
    "--name": "name",
    "--lake": "lake_folder",
    "starting once with --accept-restored": "setting accept_restored to",
}


class ConfigError(UsageError):
    """Its messages never quote a value that may be a secret."""

    def __init__(self, errors: Mapping[str, str]) -> None:
        super().__init__(" ".join(["The connector's config is invalid.", *(f"{k}: {v}" for k, v in errors.items())]))
        self.errors = errors


def settings_of(config: Config, worker: Settings) -> Settings:
    """Without secrets, and so without looking at the environment."""
    errors = {key: why for key in KEYS | dict(config) if (why := _objection(key, config.get(key)))}
    given = {key.setting: config[name] for name, key in KEYS.items() if key.setting and config.get(name)}
    own = {"table", "source", "until_caught_up", *PipelineSettings.model_fields}
    values = {name: value for name, value in vars(worker).items() if name not in own and not isinstance(value, dict)}
    values |= given | _choice_of(config, errors) | {"copy": _COPIES.get(config.get("snapshot.mode", ""), True)}
    if worker.lake and config.get("lake_folder") and "lake_folder" not in errors:
        values["lake"] = f"{worker.lake}/{config['lake_folder']}"
    values |= {"state": worker.state_folder, "hash_key": worker.hash_key, "table": _sections(config, errors)}
    try:
        settings = Settings.model_validate(values)
    except ValidationError as error:
        key_of = {key.setting: name for name, key in KEYS.items()}
        found = {
            key_of[str(each["loc"][0])]: f"{each['msg'].removeprefix('Value error, ')}." for each in error.errors()
        }
        raise ConfigError(found | errors) from None
    if errors:
        raise ConfigError(errors)
    options = {name: value for name, value in vars(worker).items() if name not in own and isinstance(value, dict)}
    return settings.model_copy(
        update=options | {"source": _dsn(config, lambda _, key, text: "" if key.is_secret else text)}
    )


def settings_with_login(config: Config, worker: Settings) -> Settings:
    def allowed(name: str, key: Key, text: str) -> str:
        try:
            return _secret(text, worker) if key.is_secret else _file(text, worker) if key.is_file else text
        except UsageError as error:
            raise ConfigError({name: str(error)}) from None

    settings = settings_of(config, worker)
    secrets = {"source": _dsn(config, allowed)}
    if reference := config.get("hash_key"):
        secrets["hash_key"] = SecretStr(allowed("hash_key", KEYS["hash_key"], reference))
    return settings.model_copy(update=secrets)


def in_keys(message: str) -> str:
    """The producer's messages name flags, which a connector does not have."""
    return re.sub("|".join(map(re.escape, _WORDS)), lambda found: _WORDS[found[0]], message)


def shown_value(name: str, config: Config) -> str | None:
    key, value = KEYS.get(name), config.get(name)
    return value if key and value and (not key.is_secret or REFERENCE.fullmatch(value)) else None


def config_of(settings: Settings) -> dict[str, str]:
    """How the pipeline of a worker's own settings looks as a connector."""
    source = conninfo_to_dict(settings.dsn)
    config = {name: str(source[key.libpq]) for name, key in KEYS.items() if key.libpq in source and not key.is_secret}
    for name in ("include", "exclude"):
        if rules := getattr(settings, f"{name}_columns"):
            config[f"column.{name}.list"] = ",".join(rule[1:-1] for rule in rules)
    config |= {"name": settings.name, "connector.class": CLASSES[0], "tables": ",".join(settings.tables)}
    if settings.by_triggers:
        return config | {"capture": settings.capture}
    return config | {"slot.name": settings.slot_name, "publication.name": settings.publication_name}


def _objection(name: str, value: str | None) -> str | None:
    if name in _RENAMED:
        return f"It has a new name: write {_RENAMED[name]}."
    if not (key := KEYS.get(name)):
        if _TABLE_KEY.fullmatch(name):
            return None
        if why := next((why for pattern, why in _WHY_NOT.items() if re.fullmatch(pattern, name)), None):
            return f"Walbrook has no such key, since {why}: remove it."
        return f"Walbrook has no such key: {did_you_mean(name, KEYS, 'remove it.', cutoff=0.85)}"
    if not value:
        return "It is required." if key.is_required else None
    if key.is_secret and not REFERENCE.fullmatch(value):
        return "A config is stored in Kafka, so write ${env:NAME} or ${file:PATH:KEY} in place of the secret."
    if not key.is_secret and "${" in value:
        return "Its value can show in messages, so it takes no reference: write it out."
    if key.choices and value not in key.choices and not (name == "connector.class" and plugin_named(value)):
        return f"Use {' or '.join(key.choices)}."
    return f"{key.form[1].capitalize()}." if key.form and not re.fullmatch(key.form[0], value) else None


def plugin_named(name: str) -> str | None:
    """Connect also takes a class without its package, and that without `Connector`."""
    return next((each for each in CLASSES if name == each or each.endswith((f".{name}", f".{name}Connector"))), None)


def _choice_of(config: Config, errors: dict[str, str]) -> dict[str, Any]:
    """The settings that choose tables and columns."""

    def regexes(name: str, template: str = "/{}/") -> list[str]:
        items = [item.strip().replace("\\,", ",") for item in _LIST_ITEM.findall(config.get(name, "")) if item.strip()]
        try:
            return [
                template.format(item)
                for item in items
                if parse_regex(f"/{item}/") and parse_regex(template.format(item))
            ]
        except ValueError as error:
            errors[name] = f"{error}."
            return []

    tables = [*split_patterns(config.get("tables", "")), *regexes("table.include.list")]
    excluded = [*split_patterns(config.get("exclude_tables", "")), *regexes("table.exclude.list")]
    excluded += regexes("schema.exclude.list", r"/(?:{})\..*/")
    if schemas := regexes("schema.include.list", r"/(?:{})\..*/"):
        excluded.append(f"/(?!{'|'.join(schema[1:-1] for schema in schemas)}).*/")
    return {
        "tables": tables or schemas or ([] if config.get("publication.name") else ["*.*"]),
        "exclude_tables": excluded,
        "include_columns": regexes("column.include.list"),
        "exclude_columns": regexes("column.exclude.list"),
    }


def _sections(config: Config, errors: dict[str, str]) -> dict[str, Section]:
    """From the keys `table.PATTERN.SETTING`."""
    sections: dict[str, Section] = {}
    for found in filter(None, map(_TABLE_KEY.fullmatch, config)):
        try:
            given = parse_section({found[2]: config[found[0]]}).given
            sections.setdefault(TablePattern.parse(found[1]).text, {}).update(given)
        except (UsageError, ValueError) as error:
            errors[found[0]] = f"{str(error).rstrip('.')}."
    return sections


def _dsn(config: Config, value_for: Callable[[str, Key, str], str]) -> SecretStr:
    # The worker's own logins, in PGPASSWORD, ~/.pgpass or ~/.postgresql, are not for connectors.
    parts = {"port": "5432", "password": "", "passfile": f"{os.devnull}/none", "gssencmode": "disable"}
    parts |= {} if config.get("database.sslcert") else {"sslcertmode": "disable"}
    parts |= {"target_session_attrs": "primary"} if "," in config["database.hostname"] else {}
    parts |= {
        key.libpq: value_for(name, key, config[name]) for name, key in KEYS.items() if key.libpq and config.get(name)
    }
    return SecretStr(f"postgresql://?{urlencode(parts, quote_via=quote)}")


def _secret(text: str, worker: Settings) -> str:
    reference = REFERENCE.fullmatch(text)
    assert reference
    if reference["path"]:
        _file(reference["path"], worker)
    elif not any(fnmatchcase(reference["variable"], pattern) for pattern in worker.secret_variables):
        raise UsageError(f"The worker does not allow the variable {reference['variable']}: add it to secret_variables.")
    return value_of(reference)


def _file(path: str, worker: Settings) -> str:
    if "\0" in path or not any(map(Path(path).resolve().is_relative_to, worker.secret_folders)):
        raise UsageError(f"The worker does not allow the file {path}: add its folder to secret_folders.")
    return path
