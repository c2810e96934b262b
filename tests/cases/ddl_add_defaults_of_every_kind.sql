-- Older rows hold the default as it was when the column was added.
-- expect: one copy
create domain d as int default 9; create type e as enum ('a');
create table t (id int primary key); insert into t values (1);
-- step
alter table t add a timestamptz default now(), add b d, add c e default 'a', add f float8 default 0.1::float8 + 0.2, add g bytea default '\x00', add h interval default '1 day', add i int[] default '{1,2}', add j text default '', add k jsonb default '{"a": "b\\"}', add l text[] default '{}', add m boolean not null default false, add n char(3) default 'x', add o numeric(5,2) default 1.239;
insert into t (id) values (2);
-- step
alter table t alter j drop default, alter m set default true; insert into t (id) values (3);
