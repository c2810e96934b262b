"""What can be asked of a pipeline's tables, through the API or in SQL."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from producer.service import Producer
from producer.touches import Choice
from schemas.errors import UsageError
from schemas.setting_types import Patterns
from schemas.status import TouchStatus
from schemas.table_settings import TABLE_SETTINGS, Section, parse_section
from schemas.wording import did_you_mean
from walbrook.client import COMMAND_SECONDS


class Action(BaseModel):
    # A setting in the wrong place must not pass for being in force.
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    tables: Patterns = Field(min_length=1)

    def carry_out(self, producer: Producer) -> object:
        raise NotImplementedError


class _WithSettings(Action):
    settings: dict[str, Any] = {}

    @property
    def section(self) -> Section:
        return parse_section(self.settings).given


class Add(_WithSettings):
    def carry_out(self, producer: Producer) -> None:
        producer.add(self.tables, COMMAND_SECONDS, self.section, is_informed=True)


class BlindAdd(Add):
    """Asked for before a refusal of other settings could be seen, so it cannot be the answer to that."""

    def carry_out(self, producer: Producer) -> None:
        producer.add(self.tables, COMMAND_SECONDS, self.section, is_informed=False)


class Set(_WithSettings):
    unset: list[str] = []

    def carry_out(self, producer: Producer) -> None:
        for name in set(self.unset) - TABLE_SETTINGS.keys():
            raise UsageError(f"There is no table setting {name}: {did_you_mean(name, TABLE_SETTINGS, 'remove it.')}")
        if not self.settings and not self.unset:
            raise UsageError("Nothing would change: give a setting, or one to unset.")
        producer.configure(self.tables, COMMAND_SECONDS, self.section, self.unset)


class Remove(Action):
    def carry_out(self, producer: Producer) -> None:
        producer.remove(self.tables, COMMAND_SECONDS)


class Resync(Action):
    def carry_out(self, producer: Producer) -> None:
        producer.resync(self.tables, COMMAND_SECONDS)


class Touch(Action):
    keys: list[list[str] | str] | None = None
    where: str | None = Field(None, min_length=1)
    query: str | None = Field(None, min_length=1)
    order_by: str | None = None
    descending: bool = False

    def carry_out(self, producer: Producer) -> dict[int, TouchStatus]:
        if sum(each is not None for each in (self.keys, self.where, self.query)) > 1:
            raise UsageError("Rows are chosen in one way: give only keys, where or query.")
        keys = None if self.keys is None else [[key] if isinstance(key, str) else key for key in self.keys]
        choice = Choice(keys, self.where, self.query, self.order_by, self.descending)
        return {key: TouchStatus.of(each) for key, each in producer.touch(self.tables, COMMAND_SECONDS, choice).items()}
