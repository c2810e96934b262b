"""A second copy, in the state folder, of the choice of tables, their settings, and what rules are bound to.

Without it, a pipeline whose control topic is lost would start over and send the tables and columns that were kept out.
"""

from dataclasses import replace
from pathlib import Path

from producer.selection import Selection
from schemas.control_state import dump_record, load_record
from schemas.settings import Settings


def _path(settings: Settings) -> Path:
    return settings.state_folder / f"{settings.name}.tables.json"


def spare_of(selection: Selection) -> Selection:
    return replace(selection, left_paths=(), left_topics=(), owed_copies=frozenset())


def keep_spare(settings: Settings, spare: Selection) -> None:
    draft = _path(settings).with_suffix(".draft")
    draft.write_bytes(dump_record(spare))
    draft.replace(_path(settings))


def read_spare(settings: Settings) -> Selection:
    return load_record(Selection, _path(settings).read_bytes()) if _path(settings).exists() else Selection()


def forget_spare(settings: Settings) -> None:
    _path(settings).unlink(missing_ok=True)
