-- Delta cuts long strings short in its statistics, and Java sorts them otherwise than Python.
-- expect: one copy
create table t (k text primary key, v int);
insert into t values (repeat('z', 40) || '🐘', 0), (repeat('z', 40) || U&'\FFFD', 0), ('', 0);
create table u (k text primary key, v int);
insert into u values (repeat(U&'\+10FFFF', 40), 0), (repeat('🐘', 31) || 'ab', 0), (U&'\FFFD', 0);
-- step
update t set v = 1 where k like '%🐘'; update u set v = 1 where k like '🐘%';
-- step
update t set v = 2 where k like U&'%\FFFD'; update u set v = 2 where k like U&'\+10FFFF%';
-- step
update t set v = 3 where k = ''; update u set v = 3 where k = U&'\FFFD';
