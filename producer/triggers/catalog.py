"""The catalog under triggers. The queue stands for the publication, which has each heap whose triggers are sound."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from producer.catalog import Catalog
from producer.follower import Follower
from producer.postgres import Connection
from producer.publishing import Change
from producer.source import Heap, Listing, Publication
from producer.triggers import objects
from schemas.settings import Settings

_QUEUE = """
select c.oid, concat(c.oid, ':', relfilenode), pg_get_userbyid(nspowner) = current_user
from pg_class c join pg_namespace n on n.oid = relnamespace where nspname = %s and relname = 'queue'
"""
_FUNCTIONS = """
select p.oid, proname, prosrc, array(
    select array[tgrelid::text, tgenabled::text, encode(tgargs, 'escape'), concat(t.oid, '/', t.xmin)]
    from pg_trigger t where t.oid in (select objid from pg_depend where refclassid = 'pg_proc'::regclass
                                      and refobjid = p.oid and classid = 'pg_trigger'::regclass) order by t.oid)
from pg_proc p join pg_namespace n on n.oid = pronamespace where nspname = %s
"""
# A statement on a parent fires no statement trigger of its partitions or heirs, and shows their rows to the parent's.
# A subscription fires none at all.
_NEEDS_ROW_TRIGGERS = """
select unnest(array[inhrelid, inhparent]) from pg_inherits union select srrelid from pg_subscription_rel
"""


@dataclass(frozen=True)
class _Installed:
    body: str
    signature: str | None  # None unless all its triggers are there and enabled
    stamp: str  # moves if one is disabled, even for a moment


@dataclass(frozen=True)
class _Triggers(Publication):
    installed: dict[int, _Installed]
    by_row: frozenset[int]


class TriggerCatalog(Catalog):
    _also_stamped = (
        "pg_trigger where tgrelid = any(%(watched)s::oid[]) and not tgisinternal",
        "pg_proc where proname >= 'queue_keys_of_' and proname < 'queue_keys_of`'",
        "pg_subscription_rel",
    )

    def _read_publication(self) -> Publication | None:
        if not (found := self._rows(_QUEUE, self._publication)):
            return None
        (oid, stamp, is_owned), rows, installed = found[0], {}, {}
        for function, name, body, triggers in self._rows(_FUNCTIONS, self._publication):
            if heap := objects.heap_of_function(name):
                signatures = [text for table, enabled, text, _ in triggers if (table, enabled) == (str(heap), "A")]
                signature = signatures[0].removesuffix("\\000") if len(signatures) == objects.TRIGGER_COUNT else None
                rows[heap], installed[heap] = (
                    function,
                    _Installed(body, signature, " ".join(each[3] for each in triggers)),
                )
        sends_generated = self._connection.info.server_version >= 180000  # as logical replication does
        by_row = frozenset(heap for (heap,) in self._rows(_NEEDS_ROW_TRIGGERS))
        facts = oid, self._publication, stamp, True, is_owned, True, sends_generated, False
        return _Triggers(*facts, rows, frozenset(), {}, installed, by_row)

    def _as_captured(self, heap: Heap, publication: Publication | None) -> Heap:
        """Rows are read as they are at a commit, so any key will do, whatever the replica identity is."""
        usable = [index for index in heap.indexes if index.is_primary or index.can_be_identity]
        key = min(usable, key=lambda index: (not index.is_primary, not index.is_identity), default=None)
        indexes = (replace(key, is_identity=True, can_be_identity=True),) if key else ()
        heap = replace(heap, identity="i", indexes=indexes, membership=None)
        if isinstance(publication, _Triggers) and (installed := publication.installed.get(heap.name.oid)):
            is_sound = installed.signature == objects.signature(heap, by_row=heap.name.oid in publication.by_row)
            return replace(heap, membership=f"{publication.stamp}:{installed.stamp}" if is_sound else None)
        return heap


def catalog_for(settings: Settings, connection: Connection) -> Catalog:
    if settings.by_triggers:
        return TriggerCatalog(connection, settings.queue_schema)
    return Catalog(connection, settings.publication_name)


def plan_triggers(listing: Listing, followers: Collection[Follower]) -> list[Change]:
    queue = listing.publication
    assert isinstance(queue, _Triggers)
    needed = {oid: heap for each in followers for oid, heap in each.source.heaps.items() if oid not in each.refusals}
    changes = [Change(None, objects.drop_function(queue.name, oid)) for oid in queue.installed.keys() - needed.keys()]
    for oid, heap in needed.items():
        if not heap.membership:
            changes.append(Change(heap.name, objects.install(queue.name, heap, by_row=oid in queue.by_row), adds=True))
        elif queue.installed[oid].body != objects.function_body(queue.name, heap):  # a key column was renamed
            changes.append(Change(heap.name, objects.define_function(queue.name, heap)))
    return changes
