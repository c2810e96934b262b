"""Changes the choice of tables and their settings, once the change is known to hold against the catalog."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import product

from producer.catalog import Catalog
from producer.roster import Roster
from producer.rulings import Judge, require_sound
from producer.selection import Selection, matching, require_match
from producer.source import Listing
from schemas.errors import UsageError
from schemas.settings import Settings
from schemas.table_settings import Section


class Chooser:
    def __init__(self, roster: Roster, catalog: Catalog, judge: Judge) -> None:
        self._roster = roster
        self._catalog = catalog
        self._judge = judge

    def start(self, settings: Settings, *, is_new: bool) -> None:
        """Takes what has changed in the pipeline's settings since the last start."""
        before, listing = self._roster.selection, self._catalog.listing()
        for pattern in set(settings.tables) - set(before.configured):
            require_match(pattern, listing)
        selection = replace(
            before.reconfigured(settings.tables),
            excluded=settings.exclude_tables,
            column_rules=(*settings.include_columns, *settings.exclude_columns),
        )
        if is_new and settings.tables and listing.publication:
            # An adopted publication may hold tables that the user did not ask for.
            selection = replace(selection, seen_rows=frozenset(listing.publication.rows.values()))
        self._roster.selection = selection
        for key, name in self._roster.names.items():
            if before.verdict(name) and not selection.verdict(name):
                self._roster.leave(key, "it is no longer in --tables")
        sections = {pattern: section.given for pattern, section in settings.table.items()}
        edited = [
            pattern for pattern, section in sections.items() if before.configured_sections.get(pattern) != section
        ]
        self._take_if_sound(self._roster.selection.with_sections(sections), edited)

    def add(self, patterns: Sequence[str], section: Section, *, is_informed: bool) -> None:
        before, listing = self._roster.selection, self._catalog.listing()
        for pattern in patterns:
            require_match(pattern, listing)
            named = matching([pattern], listing.roots.values())
            if named and named == matching(before.excluded, named):
                raise UsageError(f"The pipeline's settings exclude {pattern}: change those first.")
        selection = before.with_rules(patterns, True).with_settings(patterns, section, ())
        selection = selection.releasing(listing, patterns, section, is_informed=is_informed)
        self._take_if_sound(selection, patterns if section else ())

    def remove(self, patterns: Sequence[str]) -> None:
        before, listing = self._roster.selection, self._catalog.listing()
        for pattern in patterns:
            if pattern not in dict(before.rules):
                require_match(pattern, listing)
        self._take_if_sound(before.with_rules(patterns, False), ())

    def configure(self, patterns: Sequence[str], section: Section, unset: Collection[str], *, releases: bool) -> None:
        """With `releases`, the holds that these settings answer end."""
        before, listing = self._roster.selection, self._catalog.listing()
        for pattern, name in product(patterns, unset):
            configured, changed = before.configured_sections, before.changed_sections
            if name in configured.get(pattern, ()) and name not in changed.get(pattern, ()):
                raise UsageError(f"The {name} of {pattern} is from walbrook.toml or a config: remove it there.")
        selection = before.with_settings(patterns, section, unset)
        if section and releases:
            selection = selection.releasing(listing, patterns, section, is_informed=True)
        is_clean_up = not section and all(pattern in before.changed_sections for pattern in patterns)
        checked = [each for each in patterns if not is_clean_up or matching([each], listing.roots.values())]
        self._take_if_sound(selection, checked)

    def _take_if_sound(self, selection: Selection, patterns: Sequence[str]) -> None:
        """The settings under these patterns must hold for the tables that they match."""

        def chosen(listing: Listing) -> set[int]:
            wanted = selection.with_publication(listing).wanted(listing, self._roster.followers)
            named = [{name.oid for name in matching([pattern], listing.roots.values())} for pattern in patterns]
            return wanted.union(*(oids for oids in named if not oids & wanted))

        if patterns:
            reading = self._catalog.read(chosen, remember=False)
            rulings = self._judge.rule_on(reading, selection, self._roster.places).values()
            for pattern in patterns:
                require_sound(pattern, selection, reading, rulings)
        self._roster.selection = selection
        self._catalog.forget()
