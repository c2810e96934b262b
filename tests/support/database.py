"""A source database that belongs to an ordinary role, and whose defaults would garble a careless reader's values."""

import secrets
import subprocess

import psycopg
from psycopg import sql
from psycopg.conninfo import make_conninfo

from infra.postgres_server import find_programs

PLAIN = "-c DateStyle=ISO,MDY -c IntervalStyle=postgres -c TimeZone=UTC -c bytea_output=hex -c extra_float_digits=3"
AWKWARD_DEFAULTS = {
    "DateStyle": "German, DMY",
    "IntervalStyle": "iso_8601",
    "TimeZone": "Pacific/Chatham",
    "bytea_output": "escape",
    "extra_float_digits": "-5",
    "quote_all_identifiers": "on",
    "standard_conforming_strings": "off",
}


class Database:
    def __init__(self, admin_dsn, encoding="UTF8"):
        self.name, self.password = f"db_{secrets.token_hex(4)}", secrets.token_hex(8)
        with psycopg.connect(admin_dsn, autocommit=True) as admin:
            admin.execute(f"create role {self.name} login replication password '{self.password}'")
            admin.execute(
                f"create database {self.name} owner {self.name} encoding {encoding} locale 'C' template template0"
            )
            for name, value in AWKWARD_DEFAULTS.items():
                admin.execute(f"alter database {self.name} set {name} = '{value}'")
            self.dsn = f"postgresql://{self.name}:{self.password}@{admin.info.host}:{admin.info.port}/{self.name}"
        self._admin_dsn = make_conninfo(admin_dsn, dbname=self.name)
        self.connection = self.connect()

    def plain_dsn(self, dsn=None):
        options = f"{PLAIN} -c quote_all_identifiers=off -c standard_conforming_strings=on"
        return make_conninfo(dsn or self.dsn, options=options, client_encoding="UTF8")

    def connect(self):
        return psycopg.connect(self.plain_dsn(), autocommit=True, prepare_threshold=None)

    def reconnect(self):
        self.connection.close()
        self.connection = self.connect()

    def run(self, script, parameters=None):
        return self.connection.execute(script, parameters)

    def value(self, query, parameters=None):
        return self.run(query, parameters).fetchone()[0]

    def connect_as_admin(self):
        return psycopg.connect(self.plain_dsn(self._admin_dsn), autocommit=True)

    def as_admin(self, script):
        with self.connect_as_admin() as admin:
            admin.execute(script)

    def psql(self, schema, script):
        """For scripts with several transactions, VACUUM or inline COPY."""
        command = [find_programs() / "psql", "-qX", "-v", "ON_ERROR_STOP=1", self.plain_dsn()]
        script = f"set search_path = {sql.Identifier(schema).as_string()}, public;\n{script}"
        done = subprocess.run(command, input=script, encoding="utf-8", capture_output=True)
        assert done.returncode == 0, done.stderr

    def tables_in(self, schema):
        query = """select relname from pg_class join pg_namespace n on n.oid = relnamespace
                   where nspname = %s and relkind in ('r', 'p') and not relispartition order by 1"""
        return [name for (name,) in self.run(query, [schema])]

    def connector_config(self, tables):
        """With its password in the variable SHOP."""
        info = self.connection.info
        login = {
            "hostname": info.host,
            "port": info.port,
            "user": info.user,
            "dbname": info.dbname,
            "password": "${env:SHOP}",
        }
        return {"connector.class": "Walbrook", "tables": tables} | {
            f"database.{key}": each for key, each in login.items()
        }

    def made_objects(self):
        """The slots and publications of this database."""
        query = """select slot_name::text from pg_replication_slots where database = current_database()
                   union all select pubname::text from pg_publication"""
        return [name for (name,) in self.run(query)]

    def close(self):
        self.run(
            "select pg_drop_replication_slot(slot_name) from pg_replication_slots "
            "where database = current_database() and not active"
        )
        self.connection.close()
