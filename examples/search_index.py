"""Keeps a full-text index of one table, in SQLite, from the table's events.

walbrook tail shop.products --json --from-start | python examples/search_index.py index.db id name
walbrook tables touch shop.products --all
"""

import json
import sqlite3
import sys

path, key, column = sys.argv[1:]
index = sqlite3.connect(path)
index.execute("create virtual table if not exists documents using fts5 (text)")

# A repeated event does no harm, since the later ones are repeated after it.
for event in map(json.loads, sys.stdin):
    old, new = event["old"], event["new"]
    with index:
        if event["op"] == "truncate":
            index.execute("delete from documents")
        elif old and new:  # its key changed
            index.execute("update or replace documents set rowid = ? where rowid = ?", [new[key], old[key]])
        elif old:
            index.execute("delete from documents where rowid = ?", [old[key]])
        if new and column in new:  # an update leaves out a large value that it did not change
            index.execute("insert or replace into documents (rowid, text) values (?, ?)", [new[key], new[column]])
    if event["op"] == "touch_end":
        print(f"The backfill {event['xid']} is in the index.", flush=True)
