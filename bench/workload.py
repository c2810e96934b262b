"""A 12-column orders table, and changes to it."""

from producer.postgres import Connection

TABLE = """
create table orders (
    id bigint primary key, customer_id int not null, status text not null, total numeric(12,2), quantity smallint,
    weight float8, paid boolean, reference uuid, placed_at timestamptz, due date, note text, attributes jsonb)
"""
_INSERT = """
insert into orders
select n, n %% 9973, 'placed', n %% 100000 / 100.0, n %% 9, n * 0.37, n %% 2 = 0, md5(n::text)::uuid,
       timestamptz '2026-01-01' + n * interval '1.000001 s', date '2026-01-01' + (n %% 365)::int, 'order ' || n,
       jsonb_build_object('channel', n %% 5)
from generate_series(%s::bigint, %s) n
"""
_UPDATE = "update orders set status = 'paid', total = total + 1 where id between %s and %s"
_DELETE = "delete from orders where id between %s and %s"


def add_odd_values(connection: Connection) -> None:
    """From now on, each tenth row has two values that Delta cannot hold."""
    connection.execute(
        """create function odd() returns trigger language plpgsql
           as $$ begin new.total = 'NaN'; new.due = 'infinity'; return new; end $$;
           create trigger odd before insert on orders for each row when (new.id % 10 = 0) execute function odd()"""
    )


def insert_rows(connection: Connection, count: int) -> None:
    connection.execute(_INSERT, [1, count])


def write_changes(connection: Connection, count: int, per_transaction: int) -> None:
    """In each ten transactions, six insert, three update and one deletes."""
    for first in range(1, count * 6 // 10, 6 * per_transaction):
        with connection.pipeline():
            for query, times in ((_INSERT, 6), (_UPDATE, 3), (_DELETE, 1)):
                for start in range(first, first + times * per_transaction, per_transaction):
                    with connection.transaction():
                        connection.execute(query, [start, start + per_transaction - 1])
