"""The source's tables as one reading of the catalog shows them."""

from dataclasses import dataclass, field
from typing import Annotated

from psycopg import sql
from pydantic import Field

from schemas.names import display_name


@dataclass(frozen=True)
class PgType:
    oid: int
    name: str
    is_builtin: bool
    length: int
    delimiter: str
    base: int  # of a domain, else 0
    base_modifier: int
    element: int  # of an array, else 0


@dataclass(frozen=True)
class Attribute:
    number: int
    name: str
    type_oid: int
    modifier: int
    length: int
    xmin: int  # moves with every change, even one that was undone
    dropped: bool
    generated: bool
    published: bool
    default_oid: int | None
    # What rows older than the column hold. That may be private, so it is never stored.
    missing: Annotated[str | None, Field(exclude=True)] = field(default=None, compare=False, repr=False)
    # Of the types nested in this one:
    composites: str = ""
    labels: dict[int, tuple[str, int]] = field(default_factory=dict)  # text and xmin, by OID


@dataclass(frozen=True)
class UniqueIndex:
    name: str
    columns: tuple[int, ...]
    is_primary: bool
    is_identity: bool
    can_be_identity: bool  # valid, not deferrable, not partial, and on NOT NULL columns
    constraint: int | None


@dataclass(frozen=True)
class Name:
    oid: int
    schema: str
    name: str

    def __str__(self) -> str:
        return display_name(self.schema, self.name)

    @property
    def identifier(self) -> sql.Identifier:
        return sql.Identifier(self.schema, self.name)


@dataclass(frozen=True)
class Heap:
    """What stores rows and sends events: a plain table, or a leaf."""

    name: Name
    kind: str  # pg_class.relkind
    filenode: int
    logged: bool
    identity: str  # pg_class.relreplident
    attributes: tuple[Attribute, ...]  # dropped ones too, so that number n is at index n - 1
    indexes: tuple[UniqueIndex, ...]
    attachment: str  # changes when it or an ancestor is attached again
    membership: str | None  # changes when it is published again
    is_filtered: bool  # the publication has a row filter or column list for it
    is_owned: bool
    ordinary_owner: str | None  # None if membership would lead to a superuser
    is_readable: bool
    has_row_security: bool
    estimated_rows: int

    @property
    def columns(self) -> tuple[Attribute, ...]:
        return tuple(attribute for attribute in self.attributes if attribute.published)

    @property
    def key_index(self) -> UniqueIndex | None:
        """The index whose columns every update and delete sends."""
        sent = {attribute.number for attribute in self.columns}
        for index in self.indexes:
            is_key = {"d": index.is_primary, "f": index.is_primary, "i": index.is_identity}.get(self.identity, False)
            if is_key and index.can_be_identity and sent.issuperset(index.columns):
                return index
        return None


@dataclass(frozen=True)
class SourceTable:
    root: Heap
    heaps: dict[int, Heap]
    codec: str | None  # set where its text is read as it is stored

    @property
    def partitioned(self) -> bool:
        return self.root.kind == "p"


@dataclass(frozen=True)
class Publication:
    oid: int
    name: str
    stamp: str
    is_ours: bool  # Walbrook made it
    is_owned: bool
    sends_everything: bool  # all four operations, by leaf
    sends_generated: bool
    has_all_tables: bool
    rows: dict[int, int]  # the OID in pg_publication_rel, by table
    filtered: frozenset[int]
    schemas: dict[int, int]

    @property
    def needs_mending(self) -> bool:
        """Someone has changed the options of Walbrook's own publication, which it then changes back."""
        return self.is_ours and self.is_owned and not self.sends_everything


@dataclass(frozen=True)
class Listing:
    """Every table of the database, in outline."""

    roots: dict[int, Name]
    root_of: dict[int, int]  # for roots and partitions alike
    partitions: dict[Name, Name]  # the root of each
    partitioned: dict[int, frozenset[str]]  # the roots that are, with their columns
    schemas: list[str]
    publication: Publication | None


@dataclass(frozen=True)
class Reading:
    listing: Listing
    tables: dict[int, SourceTable]
    types: dict[int, PgType]
