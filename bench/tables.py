"""The source tables, and changes to them. Rows are made from a number `n`."""

from dataclasses import dataclass, replace

from producer.postgres import Connection, one_row

_EVERYDAY = {
    "customer_id int not null": "n %% 9973",
    "status text not null": "'placed'",
    "total numeric(12,2)": "n %% 100000 / 100.0",
    "quantity smallint": "n %% 9",
    "weight float8": "n * 0.37",
    "paid boolean": "n %% 2 = 0",
    "reference uuid": "md5(n::text)::uuid",
    "placed_at timestamptz": "timestamptz '2026-01-01' + n * interval '1.000001 s'",
    "due date": "date '2026-01-01' + (n %% 365)::int",
    "note text": "'order ' || n",
    "attributes jsonb": "jsonb_build_object('channel', n %% 5)",
}


def _noise(size: int) -> str:
    return f"(select string_agg(md5(n || '/' || i), '') from generate_series(1, {size // 32}) i)"


@dataclass(frozen=True)
class Orders:
    """The table `orders`: a key `id`, and columns with the expression of each."""

    columns: dict[str, str]
    key_type: str = "bigint"
    key: str = "n"
    identity: str = "add primary key (id)"
    update: str = "status = 'paid', total = total + 1"

    def create(self, source: Connection, rows: int) -> None:
        source.execute(f"create table orders (id {self.key_type} not null, {', '.join(self.columns)})")
        source.execute(self._insert, [1, rows])
        source.execute(f"alter table orders {self.identity}")
        source.execute("vacuum analyze orders")

    @property
    def _insert(self) -> str:
        values = ", ".join(self.columns.values())
        return f"insert into orders select {self.key}, {values} from generate_series(%s::bigint, %s) n"

    def write_backlog(self, source: Connection, count: int, per_transaction: int) -> int:
        """Of ten transactions six insert, three update and one deletes. One insert follows, whose id is returned."""
        first_id = one_row(source, "select max(id) + 1 from orders")[0]
        chosen = "where id between %s and %s"
        mix = ((self._insert, 6), (f"update orders set {self.update} {chosen}", 3), (f"delete from orders {chosen}", 1))
        last_id = int(first_id + count * 6 // 10)
        for first in range(first_id, last_id, 6 * per_transaction):
            with source.pipeline():
                for query, times in mix:
                    for start in range(first, first + times * per_transaction, per_transaction):
                        with source.transaction():
                            source.execute(query, [start, start + per_transaction - 1])
        source.execute(self._insert, [last_id, last_id])
        return last_id

    def change(self, source: Connection, updated: list[int], deleted: list[int], customer: int) -> None:
        chosen = f"where id = any(array(select {self.key} from unnest(%s::bigint[]) n))"
        with source.transaction():
            source.execute(f"update orders set {self.update}, customer_id = %s {chosen}", [customer, updated])
            source.execute(f"delete from orders {chosen}", [deleted])


ORDERS = Orders(_EVERYDAY)
UUID_ORDERS = replace(ORDERS, key_type="uuid", key="md5('key' || n)::uuid")
KEYLESS_ORDERS = replace(ORDERS, identity="replica identity full, add exclude (id with =)")
WIDE_ORDERS = Orders(
    _EVERYDAY
    | {f"count_{i} int": f"n * {i + 1} %% 10007" for i in range(94)}
    | {f"label_{i} text": f"'label ' || n * {i + 1} %% 1009" for i in range(94)}
)
LARGE_ORDERS = Orders(_EVERYDAY | {"document text": _noise(100_000)}, update="document = reverse(document)")
TOASTED_ORDERS = Orders(_EVERYDAY | {"document text": _noise(8_000)})
