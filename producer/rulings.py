"""Holds each table's settings against its columns: what flows, where to and how, or why it cannot."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace

from producer.bindings import Bindings
from producer.conditions import Condition, parse_condition
from producer.postgres import Connection
from producer.rules import Rulebook, Rules, named_columns
from producer.selection import Selection, matching, require_match
from producer.shaping import ShapeBuilder
from producer.source import Reading, SourceTable
from producer.vetting import Access, Refusal, Verdict, statement, vet
from schemas.columns import INTEGERS, Kind
from schemas.errors import UsageError
from schemas.names import FORMER_PREFIX, feed_id, feed_label, lake_path, split_name
from schemas.policy import ERASURE_SHARES, Mode, Policy, Storage
from schemas.problems import Code, Problem
from schemas.settings import Settings
from schemas.table_settings import SHARD_BY_SUFFIX, TableSettings, by_branch
from schemas.wording import did_you_mean

_PARTITION_KINDS = (*INTEGERS, Kind.BOOLEAN, Kind.DATE, Kind.STRING)

type Place = tuple[str, str, bool]  # a lake table's path, a shard in it, and whether `target` chose it


@dataclass(frozen=True)
class Ruling:
    """On one source table, as it feeds one lake table."""

    source: SourceTable
    branch: str
    settings: TableSettings
    rules: Rules
    verdict: Verdict
    builder: ShapeBuilder
    policy: Policy
    condition: Condition | None = None
    is_private: bool = False
    fault: str | None = None  # of its settings, with the remedy

    def __str__(self) -> str:
        return feed_label(self.source.root.name.schema, self.source.root.name.name, self.branch)

    @property
    def target_path(self) -> str | None:
        return lake_path(*split_name(self.settings.target)) if self.settings.target else None

    def refused(self, fault: str) -> Ruling:
        problem = Problem.of(Code.SETTING_UNFIT, fault)
        refusal = Refusal(problem.cause, advice=problem.remedy, code=problem.code)
        refusals = dict.fromkeys(self.source.heaps or [self.source.root.name.oid], refusal)
        return replace(self, verdict=replace(self.verdict, refusals=refusals), fault=fault)


class Judge:
    def __init__(self, settings: Settings, connection: Connection) -> None:
        self._settings = settings
        self._connection = connection
        self._parsed: dict[tuple[int, str], tuple[object, Condition]] = {}

    def forget(self) -> None:
        self._parsed.clear()

    def rule_on(self, reading: Reading, selection: Selection, places: Mapping[int, Place]) -> dict[int, Ruling]:
        """By the tables' ids. `places` are those that they have now, which no other table can take from them."""
        info, rulebook = self._connection.info, Rulebook(self._settings, selection.sections, selection.legacies)
        access = Access(info.user, info.server_version, reading.listing.publication, self._settings.by_triggers)
        taken, rulings = {(name.schema, name.name) for name in reading.listing.roots.values()}, {}
        for oid, table in reading.tables.items():
            rules, verdict = (
                rulebook.rules_of(table.root, selection.bindings.get(oid, Bindings()), taken),
                vet(table, access),
            )
            for branch in rules.branches:
                rulings[feed_id(oid, branch)] = self._rule(reading, table, branch, rules, verdict)
        return rulings | dict(_clashes(rulings, places))

    def _rule(self, reading: Reading, table: SourceTable, branch: str, rules: Rules, verdict: Verdict) -> Ruling:
        own, pipeline = rules.branches[branch], self._settings
        hidden, hashed = rules.hidden(pipeline, own, verdict.key), rules.all_named(own.hash)
        types = {rules.present_name(name) or "": kind for name, kind in own.types.items()}
        types = {
            column.name: types[column.name]
            for column in table.root.columns
            if column.name in types and column.number not in hashed
        }
        partition_by, cluster_by = (
            tuple(rules.present_name(name) or name for name in names) for names in (own.partition_by, own.cluster_by)
        )
        policy = Policy(
            own.mode or Mode.MIRROR,
            own.mode is not None,
            own.metadata,
            own.ignore_truncate,
            _shard_of(own, rules),
            own.commit_interval,
            {number: table.root.attributes[number - 1].name for number in sorted(hidden)},
            tuple(name for name in own.exclude if name.startswith(FORMER_PREFIX)),
            Storage(partition_by, cluster_by, own.properties, own.change_data_feed, own.erase_within),
        )
        is_private = any((own.columns, own.exclude, own.hash, pipeline.include_columns, pipeline.exclude_columns))
        fault, key = None, b""
        try:
            key = pipeline.hash_secret if own.hash else b""
        except UsageError as error:
            fault = str(error)
        if pipeline.by_triggers and (policy.mode.keeps_every_change or policy.ignore_truncate):
            what = f"The mode {policy.mode}" if policy.mode.keeps_every_change else "The ignore_truncate"
            cause = f"{what} of {table.root.name} needs every version of a row, which triggers do not give"
            fault = f"{cause}: use a plain mirror or soft_delete, or logical capture."
        builder = ShapeBuilder(table, reading.types, verdict.key, types, hidden, hashed, key)
        ruling = Ruling(table, branch, own, rules, verdict, builder, policy, is_private=is_private)
        if fault := fault or next(_faults(ruling), None):
            return ruling.refused(fault)
        if not own.where:
            return ruling
        try:
            ruling = replace(ruling, condition=self._condition(reading, table, own.where, rules.bindings))
        except UsageError as error:
            return ruling.refused(f"The `where` of {ruling} {error}")
        return replace(ruling, verdict=replace(verdict, refusals=dict(_lacking_old_rows(ruling)) | verdict.refusals))

    def _condition(self, reading: Reading, table: SourceTable, text: str, bindings: Bindings) -> Condition:
        key, basis = (table.root.name.oid, text), table.root.attributes
        if key not in self._parsed or self._parsed[key][0] != basis:
            bound = bindings.conditions.get(text, {})
            self._parsed[key] = basis, parse_condition(self._connection, text, table, reading.types, bound)
        bindings.conditions[text] = self._parsed[key][1].names
        return self._parsed[key][1]


def _shard_of(own: TableSettings, rules: Rules) -> str:
    if own.shard != SHARD_BY_SUFFIX:
        return own.shard or ""
    names = (name for side in (1, 0) for each in reversed(rules.bindings.names) for name in [each[side]])
    return next((found[0] for name in names if (found := re.search(r"[0-9]+$", name))), "")


def _faults(ruling: Ruling) -> Iterator[str]:
    own, policy, rules, root = ruling.settings, ruling.policy, ruling.rules, ruling.source.root
    for name in rules.required - rules.bindings.columns.keys() - set(policy.erased):
        yield f"{ruling} has no column {name}: {_near(name, [ruling])}"
    for name in ruling.verdict.key.intersection(policy.hidden.values()):
        cause = f"The private column {name} is in the key of {ruling}, which every event holds"
        yield f"{cause}: let it flow, perhaps under `hash`, or give the table another replica identity."
    if own.shard and not own.target:
        yield f"{ruling} has a `shard` but no `target`: name the lake table that the shards share."
    if own.shard and not policy.shard:
        yield f"No number ends the name of {ruling}: give it a `shard` of its own, or narrow the pattern."
    is_keyless = not ruling.verdict.key and not ruling.verdict.refusals
    if is_keyless and policy.keeps_rows and policy.mode is not Mode.CHANGELOG:
        what = "ignore_truncate" if policy.mode is Mode.MIRROR else f"the mode {policy.mode}"
        yield f"{ruling} has no key, which {what} needs: give it a primary key, or use the mode changelog."
    if own.erase_within and policy.keeps_rows:
        yield f"{ruling} keeps deleted rows on purpose, so erase_within cannot hold: make it a plain mirror."
    if own.erase_within and own.commit_interval > (longest := 3600 * own.erase_within / ERASURE_SHARES):
        yield f"The commit_interval of {ruling} outlasts its events under erase_within: make it at most {longest:g}."
    types = {column.name: column.type for column in ruling.builder.build((), {}).columns}
    for setting, names in (("partition_by", policy.storage.partition_by), ("cluster_by", policy.storage.cluster_by)):
        for name in names:
            if name not in types:
                remedy = "it is private." if name in {column.name for column in root.columns} else _near(name, [ruling])
                yield f"{setting} names {name}, which the lake table of {ruling} does not have: {remedy}"
            elif types[name].array or (setting == "partition_by" and types[name].kind not in _PARTITION_KINDS):
                choice = (
                    "an integer, boolean, date or text, or use cluster_by" if setting == "partition_by" else "no array"
                )
                yield f"{setting} cannot go by {name} of {ruling}, which is {types[name]}: choose {choice}."


def _near(name: str, rulings: Collection[Ruling]) -> str:
    return did_you_mean(name, (c.name for each in rulings for c in each.source.root.columns), "correct its settings.")


def _lacking_old_rows(ruling: Ruling) -> Iterator[tuple[int, Refusal]]:
    for oid, heap in ruling.source.heaps.items():
        if ruling.policy.mode.keeps_every_change and heap.identity != "f":
            cause = (
                f"Under `where`, the mode {ruling.policy.mode} needs the whole old row of each change to {heap.name}"
            )
            fix = statement("ALTER TABLE {} REPLICA IDENTITY FULL", heap.name.identifier)
            yield oid, Refusal(cause, fix, sets_identity=True)


def _clashes(rulings: Mapping[int, Ruling], places: Mapping[int, Place]) -> Iterator[tuple[int, Ruling]]:
    """Tables with no `target` never clash with each other; paths.py sees to those."""

    def place_of(key: int) -> Place:
        ruling, name = rulings[key], rulings[key].source.root.name
        if ruling.target_path:
            return ruling.target_path, ruling.policy.shard, True
        return places[key] if key in places and not places[key][2] else (lake_path(name.schema, name.name), "", False)

    holders: dict[str, dict[str, Ruling]] = {}
    for key in sorted(rulings, key=lambda key: (places.get(key) != place_of(key), bool(rulings[key].target_path))):
        ruling, (path, shard, _) = rulings[key], place_of(key)
        shards = holders.setdefault(path.casefold(), {})
        rival = shards.get(shard) or shards.get("") or (None if shard else next(iter(shards.values()), None))
        if rival and (rival.target_path or ruling.target_path) and not ruling.fault:
            place = f"the shard {shard} of {path}" if shard and rival.policy.shard else path
            yield (
                key,
                ruling.refused(
                    f"{rival} and {ruling} would both write {place}: give each a `shard` or `target` of its own."
                ),
            )
        elif not ruling.fault or places.get(key) == place_of(key):
            shards[shard] = ruling


def require_sound(pattern: str, selection: Selection, reading: Reading, rulings: Collection[Ruling]) -> None:
    """Raises an error unless the settings under this pattern can hold for the tables that it matches."""
    require_match(pattern, reading.listing)
    matched = [each for each in rulings if matching([pattern], [each.source.root.name])]
    bound = {name for each in matched for name in (*each.rules.bindings.columns, *each.policy.erased)}
    sections = (section for text, section in selection.sections if text == pattern)
    for name in (name for section in sections for each in by_branch(section).values() for name in named_columns(each)):
        if matched and name not in bound:
            raise UsageError(f"{pattern} has no column {name}: {_near(name, matched)}")
    if fault := next(filter(None, (each.fault for each in matched)), None):
        raise UsageError(fault)
