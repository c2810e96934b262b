"""What a lake table holds at one version, or is about to."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from schemas.columns import Shape
from schemas.control import Position
from schemas.policy import Storage
from spark_apply.data_files import DataFile
from spark_apply.draft import Draft
from spark_apply.lake_schema import LakeSchema
from spark_apply.table_folder import TableFolder


@dataclass(frozen=True)
class Progress:
    """Of one shard."""

    pipeline_id: str
    table_oid: int  # `Table.id`
    generation: int
    position: Position
    version: int  # of the commit that stored this
    rows: int
    owner: str = ""
    parts: tuple[int, ...] = ()  # where it keeps rows
    storage: str = ""  # a hash of what its own settings asked of the table
    shape: str = ""  # names the property that holds it
    damage: str | None = None


@dataclass(frozen=True)
class Contents:
    schema: LakeSchema
    files: Mapping[str, tuple[DataFile, ...]] = field(default_factory=dict)  # by shard
    progress: Mapping[str, Progress] = field(default_factory=dict)

    @property
    def all_files(self) -> list[DataFile]:
        return [file for files in self.files.values() for file in files]

    def largest_row(self, shard: str) -> int:
        return self.progress[shard].position.largest_row if shard in self.progress else 0

    def schema_with(self, shard: str, shape: Shape, storage: Storage) -> LakeSchema:
        is_same = self.schema.shapes.get(shard) == shape and self.schema.storage == storage
        return self.schema if is_same else LakeSchema({**self.schema.shapes, shard: shape}, storage)

    def without(self, shard: str) -> Contents:
        """Its schema stays until `under` gives another."""
        files, progress = dict(self.files), dict(self.progress)
        files.pop(shard, None), progress.pop(shard, None)
        return replace(self, files=files, progress=progress)

    def under(self, schema: LakeSchema, folder: TableFolder) -> Contents:
        """Rewrites the files that the new schema would not read rightly."""
        if schema is self.schema:
            return self
        files = {}
        for shard, earlier in self.files.items():
            draft = Draft(folder, schema.form(shard), self.largest_row(shard))
            draft.take_over(earlier, self.schema.form(shard))
            files[shard] = tuple(draft.finish())
        return replace(self, schema=schema, files=files)

    def with_shard(self, shard: str, files: Iterable[DataFile], progress: Progress) -> Contents:
        return replace(self, files={**self.files, shard: tuple(files)}, progress={**self.progress, shard: progress})
