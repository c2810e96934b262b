-- Two rows swap keys, and each keeps its own large value.
-- expect: one copy
create table t (id int primary key, n int, big text); alter table t alter big set storage external;
insert into t values (1, 0, repeat('a', 9000)), (2, 0, repeat('b', 9000));
-- step
begin; update t set id = 3 where id = 1; update t set id = 1 where id = 2; update t set id = 2 where id = 3; update t set n = 1; commit;
