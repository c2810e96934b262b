-- Rows that differed only in a dropped column become equal.
-- expect: one copy
create table t (a int, b text, j json, p point); alter table t replica identity full; insert into t values (1, 'x', '{}', '(1,2)'), (1, 'y', '{}', '(1,2)');
-- step
update t set a = 2 where b = 'x'; alter table t add c int default 7; update t set a = 1; alter table t drop b; delete from t where ctid = (select min(ctid) from t);
