"""Which tables the pipeline follows, and with which settings.

`--tables`, `tables add|remove` and ALTER PUBLICATION all become rules.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache

from producer.bindings import Bindings
from producer.holds import Hold
from producer.legacies import Legacy
from producer.source import Listing, Name
from schemas.control import Table
from schemas.control_state import ControlState, load_record
from schemas.errors import UsageError
from schemas.names import TablePattern
from schemas.table_settings import ADDING_UP, Section, merged
from schemas.wording import did_you_mean

# The record must stay within one Kafka message.
_REMEMBERED = 2500
ALL_ROWS = frozenset({"where false"})  # the secrets of a table that is left out
_parse = cache(TablePattern.parse)


@dataclass(frozen=True)
class Mould:
    """What tells the rows of a private table where they stand under another name."""

    name: Name
    columns: frozenset[str]
    secrets: frozenset[str]  # what its rules keep back, such as "hash email"

    @property
    def hides_columns(self) -> bool:
        return not all(secret.startswith("where ") for secret in self.secrets)


@dataclass(frozen=True)
class Ground:
    """Why a table may hold the rows of a private one."""

    origin: Name
    secrets: frozenset[str]
    is_guess: bool  # from its columns


@dataclass(frozen=True)
class Suspect:
    """A table that a wildcard matches, and that stays out until its own rules keep back the secrets of each ground."""

    name: Name
    grounds: tuple[Ground, ...]

    @property
    def advice(self) -> str:
        """Names a table for each rule that it asks for, and no more."""
        links, secrets = [], frozenset[str]()
        for ground in sorted(self.grounds, key=lambda each: (each.is_guess, -len(each.secrets))):
            if not ground.secrets <= secrets:
                links.append(f"{'has the columns of' if ground.is_guess else 'comes from'} {ground.origin}")
                secrets |= ground.secrets
        cause = f"It {' and '.join(dict.fromkeys(links))}"
        if secrets >= ALL_ROWS:
            return f"{cause}, which was left out: `tables add` with its name takes it."
        return (
            f"{cause}: give it the same rules ({', '.join(sorted(secrets))}) with `tables set`, or leave it out with"
            " `tables remove`. `tables add` with its name takes it without them."
        )


@dataclass(frozen=True)
class Selection:
    configured: tuple[str, ...] = ()  # `--tables` at the last start
    rules: tuple[tuple[str, bool], ...] = ()  # the last pattern that matches a table says whether to follow it
    seen_rows: frozenset[int] = frozenset()  # of pg_publication_rel
    published: frozenset[int] = frozenset()  # the relations that Walbrook itself added
    left_paths: tuple[str, ...] = ()  # lake tables that nothing feeds now
    left_topics: tuple[str, ...] = ()  # for `drop`
    excluded: tuple[str, ...] = ()  # these win over every rule
    column_rules: tuple[str, ...] = ()  # the regexes at the last start
    paused: frozenset[int] = frozenset()  # by id
    holds: tuple[Hold, ...] = ()
    # By OID, what a wildcard must not take under another name, with its root.
    kept_out: dict[int, Name] = field(default_factory=dict)
    moulds: dict[int, Mould] = field(default_factory=dict)  # of the partitioned tables, by OID
    suspects: dict[int, Suspect] = field(default_factory=dict)  # by OID
    followed: frozenset[int] = frozenset()  # by OID. They are no suspects when the pipeline starts over
    owed_copies: frozenset[int] = frozenset()  # tables that a reset cut off, which `copy = false` must not empty
    heirs: dict[int, str] = field(default_factory=dict)  # the `Table.heir_of` of those
    configured_sections: dict[str, Section] = field(default_factory=dict)  # `[table]` at the last start
    changed_sections: dict[str, Section] = field(default_factory=dict)  # by `tables set`
    bindings: dict[int, Bindings] = field(default_factory=dict)  # by OID. They outlast a table's time in the pipeline
    legacies: dict[str, Legacy] = field(default_factory=dict)  # by table name
    bounded_topics: frozenset[str] = frozenset()  # whose retention was set for `erase_within`
    owner: str | None = None  # the `Pipeline.owner` in whose database these OIDs hold

    @classmethod
    def stored_in(cls, state: ControlState) -> Selection:
        return load_record(cls, state.private["selection"]) if "selection" in state.private else cls()

    def after_leaving(self, table: Table) -> Selection:
        paths = tuple(dict.fromkeys((table.path, *self.left_paths)))[:_REMEMBERED]
        topics = tuple(dict.fromkeys((table.topic, *self.left_topics)))[:_REMEMBERED]
        return replace(self, left_paths=paths, left_topics=topics)

    def after_drop(self) -> Selection:
        """What a later pipeline of the same name takes over, lest it send what was kept out."""
        none = frozenset[int]()
        return replace(self, seen_rows=none, published=none, paused=none, heirs={}, bounded_topics=frozenset())

    def without_oids(self) -> Selection:
        """For another database, where rules can go only by their names."""
        return replace(
            self.after_drop(), bindings={}, holds=(), kept_out={}, moulds={}, suspects={}, followed=frozenset()
        )

    @property
    def sections(self) -> list[tuple[str, Section]]:
        """A later one wins, so those that name one table come last."""
        replaced = {pattern: section.keys() - ADDING_UP for pattern, section in self.changed_sections.items()}
        configured = (
            (pattern, {name: value for name, value in section.items() if name not in replaced.get(pattern, ())})
            for pattern, section in self.configured_sections.items()
        )
        return sorted([*configured, *self.changed_sections.items()], key=lambda each: _parse(each[0]).is_exact)

    def with_settings(self, patterns: Iterable[str], section: Section, unset: Collection[str]) -> Selection:
        changed = dict(self.changed_sections)
        for pattern in patterns if section or unset else ():
            gone = {*unset, *(section.keys() - ADDING_UP)}
            kept = {name: value for name, value in changed.pop(pattern, {}).items() if name not in gone}
            changed[pattern] = merged([kept, section])
        return replace(self, changed_sections={pattern: each for pattern, each in changed.items() if each})

    def with_sections(self, sections: Mapping[str, Section]) -> Selection:
        """A setting that was edited since the last start wins over `tables set` for the same pattern."""
        changed = {
            pattern: {
                name: value
                for name, value in section.items()
                if name in ADDING_UP
                or sections.get(pattern, {}).get(name) == self.configured_sections.get(pattern, {}).get(name)
            }
            for pattern, section in self.changed_sections.items()
        }
        return replace(self, configured_sections=dict(sections), changed_sections=changed).with_settings((), {}, ())

    def verdict(self, table: Name) -> bool | None:
        if matching(self.excluded, [table]):
            return False
        verdicts = (follow for text, follow in reversed(self.rules) if _parse(text).matches(table.schema, table.name))
        return next(verdicts, None)

    def wanted(self, listing: Listing, followed: Collection[int]) -> set[int]:
        verdicts = {oid: self.verdict(name) for oid, name in listing.roots.items()}
        return {oid for oid, verdict in verdicts.items() if verdict or (verdict is None and oid in followed)}

    def releasing(self, listing: Listing, patterns: Sequence[str], section: Section, *, is_informed: bool) -> Selection:
        """Ends the holds that these settings answer."""
        holds = tuple(
            hold
            for hold in self.holds
            if hold.oid not in listing.roots
            or not hold.is_answered_by(patterns, listing.roots[hold.oid], section, is_informed=is_informed)
        )
        return replace(self, holds=holds)

    def with_rules(self, patterns: Collection[str], follow: bool) -> Selection:
        """A wildcard undoes only the removals that cover it, since a narrower one may keep a table private."""
        rules = [rule for rule in self.rules if rule[0] not in patterns]
        for pattern in patterns:
            place = len(rules)
            if follow and not names_one(pattern):
                removals = ((n, _parse(text)) for n, (text, follows) in enumerate(rules, 1) if not follows)
                place = max((n for n, removal in removals if removal.covers(_parse(pattern))), default=0)
            rules.insert(place, (pattern, follow))
        return replace(self, rules=tuple(rules))

    def reconfigured(self, patterns: Sequence[str]) -> Selection:
        """Only what changed in `--tables` counts, so that a restart does not undo `tables add` or `remove`."""
        rules = tuple(rule for rule in self.rules if rule[0] in patterns or rule[0] not in self.configured)
        new = [pattern for pattern in patterns if pattern not in self.configured]
        return replace(self, configured=tuple(patterns), rules=rules).with_rules(new, True)

    def with_publication(self, listing: Listing) -> Selection:
        """Follows the tables that someone else has added to the publication."""
        rows = listing.publication.rows if listing.publication else {}
        added = {
            listing.root_of.get(oid)
            for oid, row in rows.items()
            if row not in self.seen_rows and oid not in self.published
        }
        names = [str(name) for oid, name in listing.roots.items() if oid in added and not self.verdict(name)]
        return replace(self, seen_rows=frozenset(rows.values())).with_rules(names, True)


def names_one(text: str) -> bool:
    pattern = _parse(text)
    return not pattern.is_wildcard if pattern.whole else pattern.is_exact


def matching(patterns: Iterable[str], tables: Iterable[Name]) -> list[Name]:
    parsed = [_parse(pattern) for pattern in patterns]
    return [table for table in tables if any(pattern.matches(table.schema, table.name) for pattern in parsed)]


def require_match(pattern: str, listing: Listing) -> None:
    """A wildcard may wait for its tables, but not for its schema."""
    parsed = _parse(pattern)
    if matching([pattern], listing.roots.values()):
        return
    if parsed.is_wildcard and any(parsed.schema.fullmatch(schema) for schema in listing.schemas):
        return
    for partition, root in listing.partitions.items():
        if parsed.matches(partition.schema, partition.name):
            raise UsageError(f"{partition} is a partition: follow its root, {root}.")
    names = [*map(str, listing.roots.values()), *(f"{schema}.*" for schema in listing.schemas)]
    remedy = did_you_mean(pattern, names, "write schema.table or schema.*, as the database spells it.")
    raise UsageError(f"No table matches {pattern}: {remedy}")
