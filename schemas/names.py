"""PostgreSQL's names as users type them, and as topics, paths, Delta and Avro can hold them."""

import hashlib
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

FORMER_PREFIX = "_was_"  # of a column that keeps values which the source has dropped
RESCUED_COLUMN = "_rescued_data"
PARTITION_COLUMN = "_partition"
SHARD_COLUMN = "_shard"
S3_SCHEME = "s3://"
_LONGEST_TOPIC = 230  # of Kafka's 249, which leaves room for an id

_PART = r'"(?:[^"]|"")+"|[^".,]+'
_PATTERN = re.compile(rf"(?:({_PART})\.)?({_PART})")
_REGEX = re.compile(r"/(.+)/")


def parse_regex(text: str) -> re.Pattern[str]:
    """It must match a whole name, in any letter case, as in Debezium's lists."""
    if not (found := _REGEX.fullmatch(text)):
        raise ValueError(f"{text!r} is no regular expression; write it between slashes")
    try:
        return re.compile(found[1], re.IGNORECASE)
    except re.PatternError as error:
        raise ValueError(f"{text} is no regular expression ({error.msg})") from None


@dataclass(frozen=True)
class TablePattern:
    """`schema.table`, where `*` matches any text, except in double quotes. Letter case counts. Or a /regex/."""

    text: str
    schema: re.Pattern[str]
    table: re.Pattern[str]
    whole: re.Pattern[str] | None = None

    @classmethod
    def parse(cls, text: str) -> TablePattern:
        if _REGEX.fullmatch(text):
            return cls(text, _name_regex("*"), _name_regex("*"), parse_regex(text))
        found = _PATTERN.fullmatch(text)
        if not found:
            raise ValueError(f'{text!r} is no table name; write schema.table or schema.*, with odd names in "quotes"')
        return cls(text, _name_regex(found[1] or "public"), _name_regex(found[2]))

    @property
    def is_wildcard(self) -> bool:
        return bool(set("*+") & set(self.text)) if self.whole else _ANY_TEXT in self.table.pattern

    @property
    def is_exact(self) -> bool:
        return not self.whole and _ANY_TEXT not in self.schema.pattern + self.table.pattern

    def matches(self, schema: str, table: str) -> bool:
        if self.whole:
            return bool(self.whole.fullmatch(f"{schema}.{table}"))
        return bool(self.schema.fullmatch(schema) and self.table.fullmatch(table))

    def covers(self, other: TablePattern) -> bool:
        """Whether it plainly matches all that the other does."""
        found = None if other.whole else _PATTERN.fullmatch(other.text)
        return bool(found and self.matches(*_names_in(found)))


_ANY_TEXT = "(?s:.*)"


def _name_regex(part: str) -> re.Pattern[str]:
    if part.startswith('"'):
        return re.compile(re.escape(unquoted(part)))
    return re.compile(_ANY_TEXT.join(map(re.escape, part.split("*"))))


def unquoted(name: str) -> str:
    return name[1:-1].replace('""', '"') if name.startswith('"') and name.endswith('"') else name


def split_name(text: str) -> tuple[str, str]:
    found = _PATTERN.fullmatch(text)
    if not found or any(re.match(r'[^"]*[*/]', part) for part in found.groups("")):
        raise ValueError(f'{text!r} is no table name; write schema.table, with odd names in "quotes"')
    return _names_in(found)


def _names_in(found: re.Match[str]) -> tuple[str, str]:
    return unquoted(found[1] or "public"), unquoted(found[2])


def split_patterns(text: str) -> list[str]:
    """Splits at the commas outside double quotes and /regexes/."""
    return [item.strip() for item in re.findall(r'\s*/[^/]+/\s*(?=,|$)|(?:"[^"]*"|[^,])+', text) if item.strip()]


def display_name(schema: str, table: str) -> str:
    """The name as a pattern that matches this table alone."""
    return ".".join(
        name if re.fullmatch(r"[\w$-]+", name) else '"' + name.replace('"', '""') + '"' for name in (schema, table)
    )


def feed_label(schema: str, table: str, branch: str) -> str:
    return display_name(schema, table) + (f" -> {branch}" if branch else "")


def short_hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:8]


def feed_id(oid: int, branch: str) -> int:
    """Of a source table with one of its lake tables. It stays below 2**53, which every reader of JSON holds."""
    return oid | (int(short_hash(branch), 16) % 0xFFFFF + 1 << 32 if branch else 0)


def _legal(name: str, illegal: str) -> str:
    """A changed name gains a hash of the original, so that two names never become one."""
    legal = re.sub(illegal, "_", name)
    return name if legal == name else f"{legal}-{short_hash(name)}"


def lake_path(schema: str, table: str) -> str:
    # A folder called _delta_log would pass for the log of the folder above it.
    return "/".join(_legal(name, r"[^\w-]|(?i:(?<=^_)d(?=elta_log$))") for name in (schema, table))


def control_topic(pipeline: str) -> str:
    return f"{pipeline}.control"


def copy_topic(pipeline: str) -> str:
    return f"{pipeline}.copy"


def connectors_topic(worker: str) -> str:
    return f"{worker}.connectors"


def leader_topic(worker: str) -> str:
    return f"{worker}.leader"


def table_topic(prefix: str, names: Sequence[str], table_id: int, taken: Iterable[str]) -> str:
    topic = ".".join([prefix, *(_legal(name, r"[^A-Za-z0-9_-]") for name in names)])[:_LONGEST_TOPIC]

    def as_kafka_compares(name: str) -> str:
        return name.replace(".", "_").lower()

    return f"{topic}-{table_id}" if as_kafka_compares(topic) in map(as_kafka_compares, taken) else topic


def delta_field_names(names: Sequence[str], reserved: Iterable[str] = ()) -> list[str]:
    return _unique(names, lambda name: re.sub(r"[ ,;{}()=`\x00-\x1f]", "_", name), reserved)


def avro_field_names(names: Sequence[str]) -> list[str]:
    return _unique(names, lambda name: re.sub(r"^(?=\d)|\W", "_", name, flags=re.ASCII))


def _unique(names: Sequence[str], make_legal: Callable[[str], str], reserved: Iterable[str] = ()) -> list[str]:
    """Unique whatever the letter case, as Spark needs. Names that are legal already have the first pick."""
    taken = {RESCUED_COLUMN, PARTITION_COLUMN, "_metadata", *map(str.casefold, reserved)}
    chosen: dict[int, str] = {}
    for index, name in sorted(enumerate(names), key=lambda item: make_legal(item[1]) != item[1]):
        candidate, attempt = make_legal(name), 1
        while candidate.casefold() in taken:
            attempt += 1
            candidate = f"{make_legal(name)}_{attempt}"
        taken.add(candidate.casefold())
        chosen[index] = candidate
    return [chosen[index] for index in range(len(names))]
