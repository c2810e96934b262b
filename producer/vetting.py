"""Decides whether a table can be published and copied without harm, and if not, which SQL makes it so."""

from dataclasses import dataclass

from psycopg import sql

from producer.source import Heap, Publication, SourceTable
from schemas.problems import Code, Problem


@dataclass(frozen=True)
class Access:
    role: str
    server_version: int
    publication: Publication | None
    by_triggers: bool = False


@dataclass(frozen=True)
class Refusal:
    cause: str
    fix: str | None = None  # SQL
    advice: str = ""  # where no SQL helps
    sets_identity: bool = False
    only_for_copy: bool = False  # the stream itself is not affected
    is_passing: bool = False  # Walbrook sets this right by itself
    code: Code = Code.TABLE_UNFIT

    @property
    def problem(self) -> Problem:
        return Problem(self.code, self.cause, f"run {self.fix};" if self.fix else self.advice)


@dataclass(frozen=True)
class Verdict:
    key: frozenset[str]  # column names
    refusals: dict[int, Refusal]  # by heap


def statement(template: str, *names: sql.Composable | str) -> str:
    parts = (sql.Identifier(name) if isinstance(name, str) else name for name in names)
    return sql.SQL(template).format(*parts).as_string()


def vet(table: SourceTable, access: Access) -> Verdict:
    heaps = table.heaps.values()
    keys = {_key_names(heap) for heap in heaps if heap.key_index or heap.identity == "f"} or {_key_names(table.root)}
    # Leaves that disagree on a key leave only the whole row to go by.
    key = keys.pop() if len(keys) == 1 else frozenset()
    refusals = {heap.name.oid: refusal for heap in heaps if (refusal := _refusal(heap, key, access))}
    return Verdict(key, refusals)


def incomplete_publication(publication: Publication) -> tuple[str, str]:
    """The cause and the fix."""
    options = "publish = 'insert, update, delete, truncate', publish_via_partition_root = false"
    return (
        f"The publication {publication.name} leaves out some operations, or hides partitions behind their root",
        statement(f"ALTER PUBLICATION {{}} SET ({options})", publication.name),
    )


def _key_names(heap: Heap) -> frozenset[str]:
    index = heap.key_index
    return frozenset(heap.attributes[number - 1].name for number in (index.columns if index else ()))


def _refusal(heap: Heap, key: frozenset[str], access: Access) -> Refusal | None:
    name, table, publication = heap.name, heap.name.identifier, access.publication
    if heap.kind == "f":
        return Refusal(
            f"{name} is a foreign table, which has no WAL", advice="detach it, or remove its root from the pipeline."
        )
    if not heap.logged:
        return Refusal(
            f"{name} is unlogged, so its changes are in no WAL", statement("ALTER TABLE {} SET LOGGED", table)
        )
    if access.by_triggers and (not key or _key_names(heap) != key):
        cause = f"{name} has no key{' in common with the other partitions' * bool(heap.key_index)}, which triggers need"
        return Refusal(cause, advice="give it a primary key.")
    if heap.identity != "f" and (not key or _key_names(heap) != key):
        return _identity_refusal(heap, key)
    unsent = [column.name for column in heap.attributes if column.generated and not column.published]
    if heap.identity == "f" and unsent and access.server_version >= 180000:
        return Refusal(
            f"Under REPLICA IDENTITY FULL, publishing {name} without its generated column {unsent[0]} would make "
            "its updates fail",
            advice="give the table a primary key and REPLICA IDENTITY DEFAULT.",
        )
    if publication and not publication.sends_everything:
        return Refusal(*incomplete_publication(publication), is_passing=publication.needs_mending)
    if publication and heap.is_filtered:
        return Refusal(
            f"The publication sends only some rows or columns of {name}",
            statement(
                "ALTER PUBLICATION {0} DROP TABLE {1}; ALTER PUBLICATION {0} ADD TABLE {1}", publication.name, table
            ),
            is_passing=publication.is_ours and publication.is_owned and heap.is_owned,
        )
    if not heap.membership and publication and not publication.is_owned:
        return Refusal(
            f"{name} is not in the publication, which belongs to another role",
            statement("ALTER PUBLICATION {} ADD TABLE ONLY {}", publication.name, table),
        )
    if not heap.membership and not heap.is_owned:
        cause = f"Only its owner can {'put triggers on' if access.by_triggers else 'publish'} {name}"
        if heap.ordinary_owner:
            return Refusal(cause, statement("GRANT {} TO {}", heap.ordinary_owner, access.role))
        return Refusal(cause, statement("ALTER TABLE {} OWNER TO {}", table, access.role))
    if not heap.is_readable:
        fix = statement("GRANT USAGE ON SCHEMA {0} TO {1}; GRANT SELECT ON {2} TO {1}", name.schema, access.role, table)
        return Refusal(f"The role cannot read {name}", fix, only_for_copy=not access.by_triggers)
    if heap.has_row_security:
        fix = statement("ALTER ROLE {} BYPASSRLS", access.role)
        return Refusal(
            f"Row security would hide rows of {name} from the copy", fix, only_for_copy=not access.by_triggers
        )
    return None


def _identity_refusal(heap: Heap, key: frozenset[str]) -> Refusal:
    fix = statement("ALTER TABLE {} REPLICA IDENTITY FULL", heap.name.identifier)
    if heap.key_index:
        return Refusal(f"{heap.name} has another key than the other partitions", fix, sets_identity=True)
    sent = {column.number: column.name for column in heap.columns}
    for index in sorted(heap.indexes, key=lambda index: not index.is_primary):
        if (
            index.can_be_identity
            and sent.keys() >= set(index.columns)
            and key in (set(), {sent[n] for n in index.columns})
        ):
            template = "ALTER TABLE {} REPLICA IDENTITY " + ("DEFAULT" if index.is_primary else "USING INDEX {}")
            fix = statement(template, heap.name.identifier, index.name)
            break
    cause = f"{heap.name} has no usable key, so publishing it would make its updates and deletes fail"
    return Refusal(cause, fix, sets_identity=True)
