"""Tests the server, the role and the tables before anything is made. Each finding carries the SQL that fixes it."""

from collections.abc import Collection, Iterator
from contextlib import closing
from dataclasses import dataclass
from enum import StrEnum

from producer.postgres import Connection, connect, one_row
from producer.rulings import Judge, require_sound
from producer.selection import Selection, matching, require_match
from producer.slots import find_slot
from producer.source import Listing
from producer.spare_settings import read_spare
from producer.triggers.catalog import catalog_for
from producer.vetting import incomplete_publication, statement
from schemas.errors import UsageError
from schemas.names import parse_regex
from schemas.settings import Settings
from schemas.wording import did_you_mean

_OLDEST_VERSION = 140000
# One for the stream, and one that exports a snapshot.
_SLOTS_NEEDED = 2
_OR_TRIGGERS = "If you cannot, give --capture trigger."

_COLUMNS = """
select concat_ws('.', nspname, relname, attname)
from pg_attribute join pg_class c on c.oid = attrelid join pg_namespace n on n.oid = relnamespace
where relkind in ('r', 'p') and not relispartition and attnum > 0 and not attisdropped and nspname <> 'pg_catalog'
"""


class Severity(StrEnum):
    ERROR = "error"  # the pipeline cannot start
    TABLE = "table"  # one table cannot, and the others will
    WARNING = "warning"


@dataclass(frozen=True)
class Finding:
    severity: Severity
    message: str
    sql: str | None = None
    setting: str | None = None  # the one to correct


def _with_sql(severity: Severity, cause: str, sql: str, afterwards: str = "") -> Finding:
    return Finding(severity, f"{cause}: run {sql};{afterwards and ' ' + afterwards}", f"{sql};")


def check_source(settings: Settings, accepted: Collection[str] | None = None) -> list[Finding]:
    """Patterns that were `accepted` earlier may match nothing now. By default, those of the last start."""
    with closing(connect(settings.dsn)) as connection:
        if connection.info.server_version < _OLDEST_VERSION:
            return [Finding(Severity.ERROR, "Walbrook needs PostgreSQL 14 or later: upgrade the server.")]
        if one_row(connection, "select pg_is_in_recovery()")[0]:
            return [Finding(Severity.ERROR, "The source is a standby: point --source at the primary.")]
        if settings.by_triggers:
            return list(_tables(connection, settings, accepted))
        findings = list(_server(connection, settings))
        findings += _role(connection, settings, can_try=all(each.severity is not Severity.ERROR for each in findings))
        return [*findings, *_slot(connection, settings), *_tables(connection, settings, accepted)]


def _server(connection: Connection, settings: Settings) -> Iterator[Finding]:
    def setting(name: str) -> str:
        return str(one_row(connection, "select current_setting(%s)", [name])[0])

    restart, reload = "then restart PostgreSQL.", "then SELECT pg_reload_conf();"
    if (level := setting("wal_level")) != "logical":
        cause = f"wal_level is {level}, too low for logical decoding"
        yield _with_sql(Severity.ERROR, cause, "ALTER SYSTEM SET wal_level = logical", f"{restart} {_OR_TRIGGERS}")
    others = {
        "max_replication_slots": "select count(*) from pg_replication_slots where slot_name <> %s and not temporary",
        "max_wal_senders": """select count(*) from pg_stat_replication where application_name <> 'walbrook'
            and pid is distinct from (select active_pid from pg_replication_slots where slot_name = %s)""",
    }
    for limit, query in others.items():
        needed = one_row(connection, query, [settings.slot_name])[0] + _SLOTS_NEEDED
        if int(setting(limit)) < needed:
            cause = f"{limit} is {setting(limit)}, and Walbrook needs {_SLOTS_NEEDED} beside those in use"
            yield _with_sql(Severity.ERROR, cause, f"ALTER SYSTEM SET {limit} = {needed + 4}", restart)
    if "*" in setting("synchronous_standby_names"):
        cause = "synchronous_standby_names has *, so commits could wait for the lake"
        fix = "ALTER SYSTEM SET synchronous_standby_names = '<your standbys>'"
        yield _with_sql(Severity.ERROR, cause, fix, reload)
    if setting("max_slot_wal_keep_size") == "-1":
        cause = "max_slot_wal_keep_size is unlimited, so the slot of a stopped pipeline can fill the disk"
        yield _with_sql(Severity.WARNING, cause, "ALTER SYSTEM SET max_slot_wal_keep_size = '50GB'", reload)
    standbys = one_row(connection, "select count(*) from pg_replication_slots where slot_type = 'physical'")[0]
    if standbys and connection.info.server_version >= 170000 and not setting("synchronized_standby_slots"):
        cause = "synchronized_standby_slots is empty, so the lake can get ahead of a standby that you fail over to"
        fix = "ALTER SYSTEM SET synchronized_standby_slots = '<the slot of that standby>'"
        yield _with_sql(Severity.WARNING, cause, fix, reload)


def _role(connection: Connection, settings: Settings, *, can_try: bool) -> Iterator[Finding]:
    query = "select rolreplication or rolsuper from pg_roles where rolname = current_user"
    (may_replicate,) = one_row(connection, query)
    # Managed services grant replication in ways of their own, so the better test is to try.
    if can_try:
        try:
            connect(settings.dsn, replication=True).close()
            return
        except UsageError:
            if may_replicate:
                raise
    if not may_replicate:
        role = connection.info.user
        yield _with_sql(
            Severity.ERROR,
            f"The role {role} may not replicate",
            statement("ALTER ROLE {} REPLICATION", role),
            _OR_TRIGGERS,
        )


def _slot(connection: Connection, settings: Settings) -> Iterator[Finding]:
    slot = find_slot(connection, settings.slot_name)
    if slot and (slot.plugin, slot.database) != ("pgoutput", connection.info.dbname):
        message = f"The slot {settings.slot_name} belongs to another database or plugin: give another --name or --slot."
        yield Finding(Severity.ERROR, message, setting="slot")


def _tables(connection: Connection, settings: Settings, accepted: Collection[str] | None) -> Iterator[Finding]:
    def chosen(listing: Listing) -> set[int]:
        members = listing.publication.rows if listing.publication and not settings.tables else ()
        named = {name.oid for name in matching(settings.tables, listing.roots.values())}
        excluded = {name.oid for name in matching(settings.exclude_tables, listing.roots.values())}
        return (named | {listing.root_of[oid] for oid in members if oid in listing.root_of}) - excluded

    reading = catalog_for(settings, connection).read(chosen)
    publication, info = reading.listing.publication, connection.info
    if publication is None:
        if not settings.tables:
            yield Finding(Severity.ERROR, "No tables to follow: give --tables, such as --tables 'public.*'.")
        if not one_row(connection, "select has_database_privilege(current_database(), 'CREATE')")[0]:
            fix = statement("GRANT CREATE ON DATABASE {} TO {}", info.dbname, info.user)
            yield _with_sql(
                Severity.ERROR,
                f"The role {info.user} may not create a {'schema' if settings.by_triggers else 'publication'}",
                fix,
            )
    elif not publication.sends_everything and not publication.needs_mending:
        yield _with_sql(Severity.ERROR, *incomplete_publication(publication))

    earlier = read_spare(settings) if publication else Selection()
    sections = {pattern: section.given for pattern, section in settings.table.items()}
    if accepted is None and earlier != Selection():
        unedited = (f"table.{name}" for name, each in sections.items() if earlier.configured_sections.get(name) == each)
        accepted = (*earlier.configured, *earlier.column_rules, *unedited)

    # A table that a pipeline follows may since have been renamed or dropped; its start checks the new patterns.
    def severity(pattern: str) -> Severity:
        is_old = bool(publication and publication.is_ours) if accepted is None else pattern in accepted
        return Severity.WARNING if is_old else Severity.ERROR

    for pattern in settings.tables:
        try:
            require_match(pattern, reading.listing)
        except UsageError as error:
            yield Finding(severity(pattern), str(error), setting="tables")

    selection = earlier.with_sections(sections)
    rulings = Judge(settings, connection).rule_on(reading, selection, {}).values()
    for pattern in settings.table:
        try:
            require_sound(pattern, selection, reading, rulings)
        except UsageError as error:
            yield Finding(severity(f"table.{pattern}"), str(error), setting=f"table.{pattern}")
    for ruling in (each for each in rulings if not (each.fault and matching(settings.table, [each.source.root.name]))):
        for refusal in ruling.verdict.refusals.values():
            if not (refusal.is_passing or (refusal.sets_identity and settings.set_replica_identity)):
                yield Finding(Severity.TABLE, str(refusal.problem), refusal.fix and f"{refusal.fix};")
    rules = dict.fromkeys(settings.include_columns, "include_columns")
    rules |= dict.fromkeys(settings.exclude_columns, "exclude_columns")
    known = [name for (name,) in connection.execute(_COLUMNS)] if rules else []
    for regex, setting in rules.items():
        is_bound = any(each.regexes.get(regex) for each in earlier.bindings.values())
        if not (is_bound or any(map(parse_regex(regex).fullmatch, known))):
            remedy = did_you_mean(regex.strip("/"), known, "it must match a whole schema.table.column.")
            yield Finding(severity(regex), f"No column matches {regex}: {remedy}", setting=setting)
