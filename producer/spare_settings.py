"""A second copy of the settings that `tables set` made, and of what rules are bound to, in the state folder.

Without it, a pipeline whose control topic is lost would start over and send the columns that those keep private.
"""

from dataclasses import replace
from pathlib import Path

from producer.selection import Selection
from schemas.control_state import dump_record, load_record
from schemas.settings import Settings


def _path(settings: Settings) -> Path:
    return settings.state_folder / f"{settings.name}.table-settings.json"


def keep_spare(settings: Settings, selection: Selection) -> None:
    spare = Selection(configured_sections=selection.configured_sections, changed_sections=selection.changed_sections)
    draft = _path(settings).with_suffix(".draft")
    draft.write_bytes(dump_record(replace(spare, bindings=selection.bindings)))
    draft.replace(_path(settings))


def read_spare(settings: Settings) -> Selection:
    return load_record(Selection, _path(settings).read_bytes()) if _path(settings).exists() else Selection()
