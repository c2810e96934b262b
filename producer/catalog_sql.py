"""The catalog queries. None takes a lock on a user's table, so none waits behind a migration."""

from collections.abc import Iterable

OUR_COMMENT = "Made by Walbrook"
_USER_TABLE = "relkind in ('r', 'p', 'f') and relpersistence <> 't'"

LISTING = f"""
select c.oid, n.nspname, c.relname, c.relkind::text, c.relnamespace, i.inhparent, i.xmin::text,
       case when relkind = 'p' and i.inhparent is null then array(
           select attname::text from pg_attribute where attrelid = c.oid and attnum > 0 and not attisdropped) end
from pg_class c
join pg_namespace n on n.oid = c.relnamespace
left join pg_inherits i on c.relispartition and i.inhrelid = c.oid and not i.inhdetachpending
where {_USER_TABLE} and n.nspname not in ('pg_catalog', 'information_schema')
  and coalesce(obj_description(n.oid, 'pg_namespace'), '') <> '{OUR_COMMENT}'
"""
SCHEMAS = "select nspname from pg_namespace where nspname !~ '^pg_' and nspname <> 'information_schema'"

# to_jsonb reads the columns that only later versions have.
PUBLICATION = """
select oid, concat(oid, ':', xmin), obj_description(oid, 'pg_publication'), pg_has_role(pubowner, 'USAGE'),
       pubinsert and pubupdate and pubdelete and pubtruncate and not pubviaroot,
       coalesce(to_jsonb(p) ->> 'pubgencols' = 's', false), puballtables
from pg_publication p where pubname = %s
"""
PUBLICATION_ROWS = """
select prrelid, oid, coalesce(to_jsonb(r) ->> 'prqual', to_jsonb(r) ->> 'prattrs') is not null
from pg_publication_rel r where prpubid = %s::oid
"""
PUBLICATION_SCHEMAS = "select pnnspid, oid from pg_publication_namespace where pnpubid = %s::oid"

HEAPS = """
select oid, relfilenode, relpersistence = 'p', relreplident::text,
       pg_has_role(relowner, 'USAGE'),
       (select pg_get_userbyid(relowner) where not exists (
           select from pg_roles r where rolsuper and pg_has_role(relowner, r.oid, 'MEMBER'))),
       coalesce(has_table_privilege(oid, 'SELECT') and has_schema_privilege(relnamespace, 'USAGE'), true),
       row_security_active(oid), case when reltuples > 0 then reltuples::bigint else pg_stat_get_live_tuples(oid) end
from pg_class where oid = any(%s::oid[])
"""

ATTRIBUTES = """
select attrelid, attnum, attname, atttypid, atttypmod, attlen, a.xmin::text::bigint, attisdropped, attgenerated::text,
       case when atthasmissing and not attisdropped then array_to_string(attmissingval, '') end, d.oid
from pg_attribute a left join pg_attrdef d on d.adrelid = attrelid and d.adnum = attnum
where attrelid = any(%s::oid[]) and attnum > 0
order by attrelid, attnum
"""

INDEXES = """
select indrelid, c.relname, key.columns, indisprimary, indisreplident,
       indisvalid and indimmediate and indpred is null and indexprs is null and not exists (
           select from pg_attribute where attrelid = indrelid and attnum = any(key.columns) and not attnotnull),
       (select oid from pg_constraint where conrelid = indrelid and conindid = indexrelid and contype in ('p', 'u'))
from pg_index join pg_class c on c.oid = indexrelid,
     lateral (select array(select indkey[n] from generate_series(0, indnkeyatts - 1) n) as columns) key
where indrelid = any(%s::oid[]) and indisunique
order by indexrelid
"""

TYPES = """
select t.oid, typname, typnamespace = 'pg_catalog'::regnamespace, typlen, typdelim::text, typbasetype, typtypmod,
       coalesce((select e.oid from pg_type e where e.oid = t.typelem and e.typarray = t.oid), 0::oid),
       typrelid,
       array(select atttypid from pg_attribute where attrelid = typrelid and attnum > 0 order by attnum),
       array(select rngsubtype from pg_range where t.oid in (rngtypid, rngmultitypid)),
       (select json_object_agg(e.oid, json_build_array(enumlabel, e.xmin::text::bigint))
        from pg_enum e where enumtypid = t.oid)
from pg_type t where t.oid = any(%s::oid[])
"""


def stamp(server_version: int, more: Iterable[str]) -> str:
    """The snapshot, and a hash that moves with any catalog row that a reading depends on."""
    sources = [
        f"pg_class where {_USER_TABLE}",
        "pg_namespace where nspname not like 'pg\\_%%'",
        "pg_inherits",
        "pg_enum",
        "pg_publication",
        "pg_publication_rel",
        *(["pg_publication_namespace"] if server_version >= 150000 else []),
        "pg_attribute where attrelid = any(%(watched)s::oid[]) and attnum > 0",
        "pg_index where indrelid = any(%(watched)s::oid[])",
        *more,
    ]
    hashes = ", ".join(f"(select sum(hashtextextended(concat(ctid, xmin), 0)) from {source})" for source in sources)
    return f"select pg_current_snapshot()::text, concat_ws(' ', {hashes})"
