-- Large values of several types follow a row through column changes, into another leaf, and past a TRUNCATE.
create table t (id int primary key, n int, a int[], j jsonb, b bytea, m numeric) partition by range (id);
create table t1 partition of t for values from (0) to (10); create table t2 partition of t default;
alter table t alter a set storage external, alter j set storage external, alter b set storage external, alter m set storage external;
insert into t select 1, 0, array(select generate_series(1, 3000)), to_jsonb(repeat('j', 9000)), repeat('b', 9000)::bytea, repeat('7', 9000)::numeric;
-- step
update t set n = 1; alter table t add z int default 4; update t set id = 2; alter table t rename j to jj; update t set id = 11; update t set n = 2;
-- step
begin; update t set n = 3; create temp table keep as select * from t; truncate t; insert into t select * from keep; update t set n = 4; commit;
