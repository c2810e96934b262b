"""Random tables, values and statements. Each statement is made from the catalog as it is, and some will fail."""

from dataclasses import dataclass

from psycopg import sql

NAMES = ["a", "b", "c", "A", "x y", "x_y", "ü.é", 'q"`', "select", "_rescued_data", "_partition", "${x}", "9", "it's"]
TABLE_NAMES = ["t", "T", "u", "a.b", "a_b", "../up", "x y%", "東京"]
_TEXTS = ["", " ", "NULL", "\\N", "a\tb\nc\r", 'x,"y"{z}', "Zoë 🐘", "plain", "\\", "it's"]
_MOMENTS = [
    "2024-02-29 12:34:56.789",
    "0001-01-01",
    "1582-10-10",
    "9999-12-31 23:59:59.999999",
    "1969-12-31 23:59:59.5",
]
_ODD_MOMENTS = ["infinity", "-infinity", "0044-03-15 BC", "0045-03-15 BC", "20255-01-01", "20256-01-01"]
VALUES = {
    "boolean": ["t", "f"],
    "smallint": ["0", "1", "-32768", "32767"],
    "integer": ["0", "7", "-2147483648", "2147483647"],
    "bigint": ["0", "-1", "-9223372036854775808", "9223372036854775807"],
    "real": ["0", "-0", "NaN", "Infinity", "1.1", "3.4028235e38", "1e-45"],
    "double precision": ["0", "-0", "NaN", "-Infinity", "0.1", "5e-324", "1e308"],
    "numeric(8,2)": ["0", "1.5", "-999999.99", "NaN"],
    "numeric(38,10)": ["0.0000000001", "-9999999999999999999999999999.9999999999"],
    "numeric(50,0)": ["1e45", "-1"],
    "numeric": ["0", "1.5", "1.50", "-2", "0.3333333333333333333333", "0.3333333333333333333334", "NaN", "Infinity"] * 4
    + ["1e30"],
    "date": _MOMENTS + _ODD_MOMENTS,
    "timestamp without time zone": _MOMENTS + _ODD_MOMENTS,
    "timestamp with time zone": _MOMENTS + _ODD_MOMENTS,
    "bytea": ["\\x", "\\x00ff", "\\x5c"],
    "text": _TEXTS,
    "character varying(20)": _TEXTS,
    "uuid": ["00000000-0000-0000-0000-000000000000", "ffffffff-ffff-ffff-ffff-fffffffffffe"],
    "jsonb": ["null", '{"k": [1, "\\\\"]}'],
    "interval": ["1 day", "24 hours", "-1 mon 3 sec"],
    "integer[]": ["{}", "{1,NULL}", "{{1,2},{3,4}}", "[0:1]={5,6}", "{5,6}"],
    "text[]": ["{}", '{"",NULL,"NULL","a\\\\b","x,\\"y"}', "{{a},{b}}"],
    "numeric[]": ["{1.5,NaN}", "{}", "{0.3333333333333333333333}", "{2}"],
    "date[]": ["{infinity,2020-01-01}", "{2020-01-01}"],
    "box[]": ["{(1,1),(0,0);(2,2),(1,1)}"],
    "price": ["1.25", "NaN"],
}
_KEY_TYPES = ["text", "date", "numeric", "double precision", "bytea", "uuid", "integer[]", "mood"]
_WIDER = {
    "integer": "bigint",
    "smallint": "integer",
    "character varying(20)": "text",
    "numeric(8,2)": "numeric",
    "date": "timestamp without time zone",
}
TYPES = [*VALUES, "text", "text", "mood", "mood[]", "pair"]
SETUP = """
create type mood as enum ('calm', 'cross');
create type pair as (n int, s text);
create domain price as numeric(6,2);
"""
_LEAF_WIDTH = 10


def quoted(name):
    return sql.Identifier(name).as_string()


@dataclass
class Table:
    name: str
    oid: int
    columns: list  # quoted name and type; the first is an integer that no statement drops
    leaves: list
    primary_key: str | None


class Playwright:
    """Writes statements for the schema that is first on the connection's search path."""

    def __init__(self, random, connection):
        self.random, self.connection = random, connection
        self._serial = 0

    def statement(self, *, ddl):
        """Its kind and its SQL."""
        tables = self._tables()
        if not tables:
            return "create_table", self.create_table(None)
        table = self.random.choice(tables)
        dml = [self.insert] * 5 + [self.update] * 5 + [self.move_key, self.move_key, self.delete]
        make = self.random.choice(self._ddl(table, len(tables)) if ddl else dml)
        return make.__name__, make(table)

    def _ddl(self, table, count):
        choices = [self.add_column] * 3 + [self.drop_column, self.rename_column] * 2
        choices += [self.swap_columns, self.change_type, self.rename_table, self.swap_table, self.housekeep]
        choices += [self.change_key, self.change_identity, self.change_enum, self.change_composite, self.truncate]
        choices += [self.create_table if count < 3 else self.drop_table]
        leaves = [self.add_leaf, self.add_leaf, self.attach_leaf, self.remove_leaf]
        return choices + leaves * 2 * self._is_partitioned(table)

    def _rows(self, query, *parameters):
        return self.connection.execute(query, parameters or None).fetchall()

    def _tables(self):
        listing = """select relname, oid from pg_class where relnamespace = current_schema()::regnamespace
                     and relkind in ('r', 'p') and not relispartition order by oid"""
        columns = """select quote_ident(attname), format_type(atttypid, atttypmod) from pg_attribute
                     where attrelid = %s and attnum > 0 and not attisdropped order by atttypid <> 23, attnum"""
        leaves = "select relid::text from pg_partition_tree(%s) where isleaf and level > 0 order by relid::oid"
        key = "select max(quote_ident(conname)) from pg_constraint where conrelid = %s and contype = 'p'"
        return [
            Table(
                quoted(name),
                oid,
                self._rows(columns, oid),
                [leaf for (leaf,) in self._rows(leaves, oid)],
                self._rows(key, oid)[0][0],
            )
            for name, oid in self._rows(listing)
        ]

    def _is_partitioned(self, table):
        return self._rows("select relkind = 'p' from pg_class where oid = %s", table.oid)[0][0]

    def _fresh(self, prefix):
        self._serial += 1
        return f"{prefix}{self._serial}"

    def _value(self, kind, *, nullable=True):
        chance = self.random.random()
        if nullable and chance < 0.1:
            return "null"
        if kind in ("text", "bytea", "text[]") and nullable and chance < 0.5:
            # Too large to stay in its row, and too random to compress.
            large = f"(select string_agg(md5(n || '{chance}'), '') from generate_series(1, 150) n)"
            return f"array[{large}]" if kind == "text[]" else f"{large}::{kind}"
        if kind.startswith("mood"):
            label = f"(enum_range(null::mood))[1 + {self.random.randrange(99)} % cardinality(enum_range(null::mood))]"
            return f"array[{label}]" if kind.endswith("]") else label
        if kind == "pair":
            return f"""json_populate_record(null::pair, '{{"n": {self.random.randrange(3)}, "s": "x,y"}}')"""
        return f"{sql.Literal(self.random.choice(VALUES[kind])).as_string()}::{kind}"

    def _other_column(self, table):
        return self.random.choice(table.columns[1:] or [("missing", "text")])

    def _some(self):
        return f"where random() < {self.random.choice([0.15, 0.4, 1])}"

    def insert(self, table):
        rows = [
            ", ".join(
                [str(self.random.randrange(3 * _LEAF_WIDTH)), *(self._value(kind) for _, kind in table.columns[1:])]
            )
            for _ in range(self.random.randint(1, 3))
        ]
        rows += rows[:1] * (table.primary_key is None)
        names = ", ".join(name for name, _ in table.columns)
        conflict = "on conflict do nothing" if self.random.random() < 0.7 else ""
        return f"insert into {table.name} ({names}) values ({'), ('.join(rows)}) {conflict}"

    def update(self, table):
        name, kind = self._other_column(table)
        return f"update {table.name} set {name} = {self._value(kind)} {self._some()}"

    def move_key(self, table):
        key = table.columns[0][0]
        return (
            f"update {table.name} set {key} = ({key} + {self.random.randint(1, 29)}) % {3 * _LEAF_WIDTH} {self._some()}"
        )

    def delete(self, table):
        return f"delete from {table.name} where random() < 0.3"

    def truncate(self, table):
        return f"truncate {self.random.choice([table.name, *table.leaves])}"

    def create_table(self, _):
        name, (key, second, *others) = (
            quoted(self.random.choice(TABLE_NAMES)),
            map(quoted, self.random.sample(NAMES, 5)),
        )
        columns = ", ".join([f"{key} int not null", *(f"{other} {self.random.choice(TYPES)}" for other in others)])
        full, index = f"alter table {name} replica identity full", self._fresh("index")
        key_type = self.random.choice(_KEY_TYPES)
        leaves = "; ".join(self._leaf(name, n) for n in self.random.sample(range(3), self.random.randint(2, 3)))
        return self.random.choice(
            [
                f"create table {name} ({columns}, primary key ({key}))",
                f"create table {name} ({columns}, primary key ({key})); {full}",
                f"create table {name} ({columns}, primary key ({key}) deferrable); {full}",
                f"create table {name} ({columns}, {second} {key_type}, primary key ({second}, {key}))",
                f"create table {name} ({columns}); {full}",
                f"create table {name} ({columns}); create unique index {index} on {name} ({key}); "
                f"alter table {name} replica identity using index {index}",
                *[f"create table {name} ({columns}, primary key ({key})) partition by range ({key}); {leaves}"] * 3,
                f"create table {name} ({columns}, primary key ({key})); create table {self._fresh('heir')} "
                f"(primary key ({key})) inherits ({name})",
            ]
        )

    def drop_table(self, table):
        return f"drop table {table.name}"

    def add_column(self, table):
        kind = self.random.choice(TYPES)
        value = self._value(kind, nullable=False)
        default = self.random.choice(
            ["", f"default {value}", f"default {value}", f"default case when random() < 0.5 then {value} end"]
        )
        return f"alter table {table.name} add {quoted(self.random.choice(NAMES))} {kind} {default}"

    def drop_column(self, table):
        return f"alter table {table.name} drop {self._other_column(table)[0]}"

    def rename_column(self, table):
        old, new = self.random.choice(table.columns)[0], quoted(self.random.choice(NAMES))
        return f"alter table {table.name} rename {old} to {new}"

    def swap_columns(self, table):
        left, right = self._other_column(table)[0], self._other_column(table)[0]
        return "; ".join(
            f"alter table {table.name} rename {a} to {b}" for a, b in ((left, "spare"), (right, left), ("spare", right))
        )

    def change_type(self, table):
        name, kind = self._other_column(table)
        change = self.random.choice([_WIDER.get(kind, "text"), f"{kind} using {self._value(kind, nullable=False)}"])
        return f"alter table {table.name} alter {name} type {change}"

    def rename_table(self, table):
        return f"alter table {table.name} rename to {quoted(self.random.choice(TABLE_NAMES))}"

    def swap_table(self, table):
        fresh = self._fresh("fresh")
        return (
            f"create table {fresh} (like {table.name} including all); alter table {fresh} replica identity full; "
            f"insert into {fresh} select * from only {table.name} {self._some()}; "
            f"alter table {table.name} rename to {self._fresh('retired')}; alter table {fresh} rename to {table.name}"
        )

    def housekeep(self, table):
        return self.random.choice(
            [
                f"vacuum full {table.name}",
                f"cluster {table.name} using {table.primary_key}",
                f"create index on {table.name} ({table.columns[0][0]})",
                f"alter table {table.name} alter {self._other_column(table)[0]} set storage external",
            ]
        )

    def change_key(self, table):
        drop = f"drop constraint {table.primary_key}, " if table.primary_key else ""
        columns = ", ".join([table.columns[0][0], self._other_column(table)[0]][: self.random.randint(1, 2)])
        then = self.random.choice([f"add primary key ({columns})", "replica identity full"])
        return f"alter table {table.name} {drop}{then}"

    def change_identity(self, table):
        target = self.random.choice([table.name, *table.leaves])
        return f"alter table {target} replica identity {self.random.choice(['full', 'full', 'default', 'nothing'])}"

    def change_enum(self, _):
        labels = self._rows("select enumlabel from pg_enum where enumtypid = 'mood'::regtype order by oid")
        action = self.random.choice(["add value", f"rename value '{self.random.choice(labels)[0]}' to"])
        return f"alter type mood {action} '{self._fresh('label ')}'"

    def change_composite(self, _):
        return f"alter type pair {self.random.choice(['add attribute extra int', 'drop attribute extra'])}"

    def _leaf(self, name, number):
        return f"create table {self._fresh('leaf')} partition of {name} {self._bounds(number)}"

    def _bounds(self, number):
        return f"for values from ({number * _LEAF_WIDTH}) to ({(number + 1) * _LEAF_WIDTH})"

    def add_leaf(self, table):
        return self._leaf(table.name, self.random.randrange(3))

    def attach_leaf(self, table):
        leaf, number, key = self._fresh("leaf"), self.random.randrange(3), table.columns[0][0]
        columns = ", ".join(f"{name} {kind}" for name, kind in reversed(table.columns))
        return (
            f"create table {leaf} ({columns}, primary key ({key})); "
            f"insert into {leaf} ({key}) values ({number * _LEAF_WIDTH}); "
            f"alter table {table.name} attach partition {leaf} {self._bounds(number)}"
        )

    def remove_leaf(self, table):
        leaf = self.random.choice(table.leaves or ["missing"])
        return self.random.choice([f"drop table {leaf}", f"alter table {table.name} detach partition {leaf}"])
