"""A shop whose customers order, pay and cancel."""

import random
import threading

import psycopg

TABLES = ("customers", "products", "orders", "order_lines")
_CUSTOMERS, _PRODUCTS, _PAST_ORDERS = 5_000, 200, 50_000

_SCHEMA = f"""
create schema shop;
create table shop.customers (id int primary key, name text not null, joined date not null);
create table shop.products (id int primary key, name text not null, price numeric(8,2) not null, stock int not null);
create table shop.orders (
    id bigint generated always as identity primary key, customer_id int not null references shop.customers,
    state text not null, placed_at timestamptz not null default now());
create table shop.order_lines (
    order_id bigint references shop.orders on delete cascade, product_id int references shop.products,
    quantity smallint not null, price numeric(8,2) not null, primary key (order_id, product_id));

insert into shop.customers select n, 'Customer ' || n, current_date - n % 900 from generate_series(1, {_CUSTOMERS}) n;
insert into shop.products select n, 'Product ' || n, 1 + n * 0.37, 100000 from generate_series(1, {_PRODUCTS}) n;
insert into shop.orders (customer_id, state, placed_at)
    select 1 + n % {_CUSTOMERS}, 'shipped', now() - n * interval '7 min' from generate_series(1, {_PAST_ORDERS}) n;
insert into shop.order_lines
    select o.id, p.id, 1 + o.id % 3, p.price
    from shop.orders o, generate_series(0, 1) n, shop.products p where p.id = 1 + (o.id * 7 + n) % {_PRODUCTS};
analyze;
"""
_PLACE = """
with placed as (insert into shop.orders (customer_id, state) values (%s, 'placed') returning id),
     taken as (update shop.products set stock = stock - 1 where id = any(%s) returning id, price),
     lines as (insert into shop.order_lines select placed.id, taken.id, 1, price from placed, taken)
select id from placed
"""


def found_shop(dsn: str) -> None:
    with psycopg.connect(dsn) as connection:
        connection.execute(_SCHEMA)


def trade(dsn: str, closing_time: threading.Event) -> None:
    unpaid: list[int] = []
    with psycopg.connect(dsn, autocommit=True) as connection:
        while not closing_time.wait(0.01):
            basket = random.sample(range(1, _PRODUCTS + 1), random.randint(1, 4))
            unpaid += connection.execute(_PLACE, [random.randint(1, _CUSTOMERS), basket]).fetchall()[0]
            if len(unpaid) > 100:
                settle = "delete from shop.orders" if random.random() < 0.1 else "update shop.orders set state = 'paid'"
                connection.execute(f"{settle} where id = %s", [unpaid.pop(random.randrange(len(unpaid)))])
