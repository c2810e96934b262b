-- Running this again keeps the requests and the grants.
create schema if not exists walbrook;
comment on schema walbrook is 'Made by Walbrook';

create table if not exists walbrook._requests (
    id bigint generated always as identity primary key,
    pipeline text,
    action text not null,
    body jsonb not null,
    requested_by name not null default session_user,
    requested_at timestamptz not null default now(),
    done_at timestamptz,
    error text
);
create index if not exists _open_requests on walbrook._requests (id) where done_at is null;
create index if not exists _refused_requests on walbrook._requests (done_at) where error is not null;

create table if not exists walbrook._reports (
    pipeline text primary key,
    status jsonb not null,
    reported_at timestamptz not null,
    -- The lake has what was committed before synced_at, unless there is a sync_error.
    synced_at timestamptz,
    sync_error text
);
comment on table walbrook._reports is 'Format 1';

create or replace view walbrook.requests as
select id, pipeline, action, body -> 'tables' ->> 0 as table_name, requested_by, requested_at, done_at, error
from walbrook._requests;

create or replace view walbrook.pipelines as
select pipeline as name, case when reported_at > now() - interval '30 s' then s.state else 'UNKNOWN' end as state,
       s.capture, s.cut_lsn, s.applied_lsn, s.confirmed_lsn, s.lag_seconds, s.queue_depth,
       s.error, (s.problem ->> 'next_retry')::timestamptz as next_retry, reported_at
from walbrook._reports, jsonb_to_record(status) s (
    state text, capture text, cut_lsn pg_lsn, applied_lsn pg_lsn, confirmed_lsn pg_lsn, lag_seconds float8,
    queue_depth bigint, error text, problem jsonb);

create or replace view walbrook.tables as
select pipeline, t.schema as schema_name, t."table" as table_name, nullif(t.branch, '') as branch, t.state, t.path,
       t.applied_lsn, t.rows, t.copies, t.last_sync, t.lag_seconds, t.error,
       (t.problem ->> 'next_retry')::timestamptz as next_retry
from walbrook._reports, jsonb_to_recordset(status -> 'tables') t (
    schema text, "table" text, branch text, state text, path text, applied_lsn pg_lsn, rows bigint, copies bigint,
    last_sync timestamptz, lag_seconds float8, error text, problem jsonb);

-- The ids of this session's requests that its waits answer for.
create or replace function walbrook._asked() returns jsonb language sql
return coalesce(nullif(current_setting('walbrook.asked', true), ''), '[]')::jsonb;

create or replace function walbrook._ask(action text, pattern text, chosen text, body jsonb) returns bigint
language plpgsql set search_path = pg_catalog, pg_temp as $$
declare
    known text[] := array(select pipeline from walbrook._reports order by 1);
    named jsonb;
    request bigint;
begin
    if chosen is null and cardinality(known) > 1 or cardinality(known) > 0 and chosen <> all(known) then
        raise invalid_parameter_value using message = format(
            'The pipelines of this database are %s: name one with pipeline => ...', array_to_string(known, ', '));
    end if;
    if (jsonb_path_exists(body, 'lax $.**.where') or jsonb_typeof(body #> '{settings,also}') = 'string')
        and not pg_has_role(session_user, current_user, 'member')
    then
        raise insufficient_privilege using message = format(
            'A where runs with the rights of %s: set it as that role, or with walbrook tables set.', current_user);
    end if;
    -- A plain name is checked at once, and its table noted. The pipeline checks all else.
    select jsonb_build_object('oid', c.oid::int8, 'schema', nspname, 'name', relname, 'columns', (
        select jsonb_object_agg(attname, attnum) from pg_attribute where attrelid = c.oid and not attisdropped))
    into named from pg_class c join pg_namespace n on n.oid = relnamespace
    where relkind in ('r', 'p') and pattern in (
        nspname || '.' || relname, quote_ident(nspname) || '.' || quote_ident(relname),
        case nspname when 'public' then relname end, case nspname when 'public' then quote_ident(relname) end);
    -- A table that was just dropped can still be removed.
    if pattern is null or pattern !~ '[*/",]' and named is null and not (action = 'remove' and (
        exists (select from walbrook.requests r where table_name = pattern and error is null) or exists (
            select from walbrook.tables
            where pattern in (schema_name || '.' || table_name, case schema_name when 'public' then table_name end))))
    then
        raise undefined_table using message = format(
            'There is no table %s: write schema.table or schema.*, as the database spells it.', pattern);
    end if;
    insert into walbrook._requests (pipeline, action, body) values (
        coalesce(chosen, known[1]), action, body || jsonb_build_object(
            'tables', array[pattern], 'table', case when action in ('add', 'remove') then named end))
    returning id into request;
    -- A request stands for an earlier one that it repeats, or whose refusal its caller could see.
    perform set_config('walbrook.asked', (coalesce(jsonb_agg(r.id), '[]') || to_jsonb(request))::text, false)
    from jsonb_array_elements(walbrook._asked()) asked join walbrook._requests r on r.id = asked::bigint
    where (r.done_at is null or r.error is not null) and not (
        r.action = _ask.action and r.body -> 'tables' ->> 0 = pattern and (
            coalesce(r.done_at < now(), false) or r.body -> 'settings' is not distinct from _ask.body -> 'settings'));
    return request;
end $$;

create or replace function walbrook.add_table(table_name text, settings jsonb default '{}', pipeline text default null)
returns bigint language sql security definer set search_path = pg_catalog, pg_temp
return walbrook._ask('add', table_name, pipeline, jsonb_build_object('settings', coalesce(settings, '{}')));

create or replace function walbrook.remove_table(table_name text, pipeline text default null)
returns bigint language sql security definer set search_path = pg_catalog, pg_temp
return walbrook._ask('remove', table_name, pipeline, '{}');

create or replace function walbrook.resync_table(table_name text, pipeline text default null)
returns bigint language sql security definer set search_path = pg_catalog, pg_temp
return walbrook._ask('resync', table_name, pipeline, '{}');

-- It takes keys and no SQL, which would run with the pipeline's rights and not the caller's.
create or replace function walbrook.touch(
    table_name text, keys anyarray default null::text[], order_by text default null, descending boolean default false,
    pipeline text default null
) returns bigint language plpgsql security definer set search_path = pg_catalog, pg_temp
set datestyle = 'ISO,MDY' set intervalstyle = postgres set extra_float_digits = 3 as $$
begin
    -- A cast of the keys could be the caller's own function.
    return walbrook._ask('touch', table_name, pipeline, jsonb_build_object(
        'keys', nullif(concat(keys), '')::text[], 'order_by', order_by, 'descending', coalesce(descending, false)));
end $$;

create or replace function walbrook.wait_for_lake(timeout interval default '5 minutes', pipeline text default null)
returns void language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
declare
    began timestamptz := clock_timestamp();
    is_synced boolean;
    failure text;
    expected bigint;
begin
    if pg_current_xact_id_if_assigned() is not null then
        raise active_sql_transaction using message = 'This transaction has written something, which cannot reach the '
            'lake before it commits: commit first, and then call wait_for_lake.';
    elsif current_setting('transaction_isolation') <> 'read committed' then
        raise invalid_transaction_state using message = 'Under one snapshot, wait_for_lake would never see the lake '
            'move: call it under READ COMMITTED.';
    elsif (select bool_and(r.pipeline <> wait_for_lake.pipeline) from walbrook._reports r) then
        raise invalid_parameter_value using message = format('There is no pipeline %s: see walbrook.pipelines.', pipeline);
    end if;
    -- The pipelines see this lock. A write would not show before the commit, and would hold up their copies.
    perform pg_advisory_xact_lock_shared(1464618060, 1);
    -- Just after the install, only some may have reported.
    select count(*) into expected from (
        select pubowner, obj_description(oid, 'pg_publication') from pg_publication union all
        select nspowner, obj_description(oid, 'pg_namespace') from pg_namespace where nspname ~ '^walbrook_queue_'
    ) made (owner, remark)
    where pg_get_userbyid(owner) = current_user and remark = 'Made by Walbrook' and wait_for_lake.pipeline is null;
    loop
        select bool_and(coalesce(synced_at >= began, false)) and count(*) >= expected, string_agg(sync_error, ' ')
        into is_synced, failure
        from walbrook._reports r where r.pipeline = coalesce(wait_for_lake.pipeline, r.pipeline);
        exit when is_synced;
        if clock_timestamp() > began + timeout then
            raise object_not_in_prerequisite_state using message = format(
                'The lake is still behind after %s: see walbrook.pipelines, and whether Walbrook runs.', timeout);
        end if;
        perform pg_sleep(0.02);
    end loop;
    select concat_ws(' ', string_agg(
            format('The request "%s %s" was refused. %s', action, body -> 'tables' ->> 0, error), ' ' order by id)
        || ' Ask again, or go on without it after RESET walbrook.asked.', failure) into failure
    from jsonb_array_elements(walbrook._asked()) asked join walbrook._requests r on id = asked::bigint
    where error is not null and requested_by = session_user and r.pipeline = coalesce(wait_for_lake.pipeline, r.pipeline);
    if failure <> '' then
        raise object_not_in_prerequisite_state using message = failure;
    end if;
end $$;

revoke all on all functions in schema walbrook from public;
revoke all on all tables in schema walbrook from public;
