"""A second copy, in the state folder, of the choice of tables, their settings, and what rules are bound to.

Without it, a pipeline that starts over, after a drop or the loss of its control topic, would send the tables and
columns that were kept out.
"""

from dataclasses import replace
from pathlib import Path

from producer.selection import Selection
from schemas.control_state import dump_record, load_record
from schemas.settings import Settings


def spare_path(settings: Settings) -> Path:
    return settings.state_folder / f"{settings.name}.tables.json"


def spare_of(selection: Selection) -> Selection:
    return replace(selection, left_paths=(), left_topics=(), owed_copies=frozenset())


def keep_spare(settings: Settings, spare: Selection) -> None:
    draft = spare_path(settings).with_suffix(".draft")
    draft.write_bytes(dump_record(spare))
    draft.replace(spare_path(settings))


def read_spare(settings: Settings) -> Selection:
    return load_record(Selection, spare_path(settings).read_bytes()) if spare_path(settings).exists() else Selection()
