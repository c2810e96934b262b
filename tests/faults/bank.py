"""Transfers that keep every table's total. A version that shows half of one, or one twice, does not balance.

`owed` moves between the keyed table and the keyless one, so its total holds only for versions that agree.
"""

import random
import threading
from contextlib import suppress

import psycopg
from deltalake import DeltaTable

from tests.support.lake import query_lake

ACCOUNTS, WALLETS, ARCHIVED = 400, 100, 30_000
CONTRACTS = 2  # accounts with a large value, which updates leave out
TOTALS = {"accounts": 1000 * ACCOUNTS, "wallets": 1000 * WALLETS, "archive": 1000 * ARCHIVED}

SETUP = f"""
create sequence numbers start 1000000;
create table accounts (id bigint primary key, holder int unique, balance bigint, owed bigint, contract text);
alter table accounts alter contract set storage external;
insert into accounts select n, n, 1000, 0, repeat(md5(n::text), case when n <= {CONTRACTS} then 100 else 1 end)
from generate_series(1, {ACCOUNTS}) n;
create table wallets (balance bigint, owed bigint);
alter table wallets replica identity full;
insert into wallets select 1000, 0 from generate_series(1, {WALLETS});
create table archive (id bigint primary key, balance bigint, note text);
insert into archive select n, 1000, md5(n::text) from generate_series(1, {ARCHIVED}) n;
"""
_WALLET = "ctid = (select ctid from wallets offset {} limit 1)"
# One transaction each, with its weight. A lock keeps two from picking the same wallet.
_TRANSFERS = {
    """update accounts set balance = balance - {amount} where holder = {a};
       update accounts set balance = balance + {amount} where holder = {b}""": 8,
    f"""select pg_advisory_xact_lock(1);
        update wallets set balance = balance - {{amount}} where {_WALLET.format("{w}")};
        update wallets set balance = balance + {{amount}} where {_WALLET.format("{v}")}""": 4,
    f"""select pg_advisory_xact_lock(1); update wallets set owed = owed - {{amount}} where {_WALLET.format("{w}")};
        update accounts set owed = owed + {{amount}} where holder = {{a}}""": 4,
    """update archive set balance = balance - {amount} where id = {x};
       update archive set balance = balance + {amount} where id = {y}""": 4,
    """with closed as (delete from archive where id = {x} returning *)
       insert into archive select id, balance, note || '.' from closed""": 1,
    "update accounts set id = nextval('numbers') where holder = {a}": 1,
    "update accounts set id = nextval('numbers') where holder = 1": 0.1,
    """update archive set balance = balance - {amount} where id = {x};
       insert into archive values (nextval('numbers'), {amount})""": 1,
    f"""with closed as (delete from archive where id > {ARCHIVED} returning balance)
        update archive set balance = balance + (select coalesce(sum(balance), 0) from closed) where id = {{x}}""": 0.3,
    # Large enough for the server to stream it, with a part that is rolled back.
    """update archive set balance = balance + (id % 2 * 2 - 1) where id >= {z} and id < {z} + 600;
       savepoint mistake; update archive set balance = 0 where id >= {z} and id < {z} + 600;
       rollback to mistake""": 0.1,
    "update accounts set balance = 0 where holder = {a}; rollback": 1,
}


class Teller(threading.Thread):
    def __init__(self, database, seed):
        super().__init__(daemon=True)
        self._database, self._random = database, random.Random(seed)
        self._closing = threading.Event()
        self.is_resting = False
        self.transfers = 0
        self.start()

    def run(self):
        while not self._closing.wait(0.05):
            with suppress(psycopg.OperationalError), self._database.connect() as connection:
                while not self._closing.wait(0.08):
                    if self.is_resting:
                        continue
                    connection.execute(f"begin isolation level repeatable read; {self._transfer()}; commit")
                    self.transfers += 1

    def _transfer(self):
        pick = self._random.randrange
        (template,) = self._random.choices(list(_TRANSFERS), list(_TRANSFERS.values()))
        holders = {name: 1 + pick(ACCOUNTS) for name in "ab"} | {name: pick(WALLETS) for name in "vw"}
        archived = {name: 1 + pick(ARCHIVED) for name in "xy"} | {"z": 1 + pick(ARCHIVED - 600)}
        return template.format(amount=1 + pick(3), **holders, **archived)

    def close(self):
        self._closing.set()
        self.join()


def total(path, column, version):
    return query_lake(path, f"select sum({column}) as total from t", version)["total"][0].as_py() or 0


class Auditor:
    def __init__(self):
        self._next = {}
        self.versions = 0

    def check_every_version(self, name, path):
        table = DeltaTable(path)
        key = name, table.metadata().id
        for version in range(self._next.get(key, 0), table.version() + 1):
            assert total(path, "balance", version) == TOTALS[name], f"version {version} of {path}"
            self.versions += 1
        self._next[key] = table.version() + 1
