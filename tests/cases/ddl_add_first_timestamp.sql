-- A timestamp column needs a Delta feature that the table did not have.
-- expect: one copy
create table t (id int primary key);
insert into t values (1);
-- step
alter table t add at timestamp; insert into t values (2, '2030-01-01');
