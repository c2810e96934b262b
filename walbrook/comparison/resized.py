"""Opens a lake table some of whose files have been replaced. A reader finds a file's footer by the size in the log."""

import json
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
from deltalake import DeltaTable

from spark_apply.table_folder import TableFolder


def resized_files(table: DeltaTable, folder: TableFolder) -> list[dict[str, Any]]:
    """An action for each, that adds it with the size that it has."""
    files = pa.table(table.get_add_actions())
    # Python cannot hold every date in the statistics.
    files = files.drop_columns({"min", "max"}.intersection(files.column_names))
    return [
        {
            "path": file["path"],
            "size": size,
            "partitionValues": {
                name: None if value is None else pa.scalar(value).cast(pa.string()).as_py()
                for name, value in file.get("partition", {}).items()
            },
            "deletionVector": file.get("deletion_vector"),
            "modificationTime": 0,
            "dataChange": True,
        }
        for file in files.to_pylist()
        if (size := folder.info(unquote(file["path"])).size) not in (None, file["size_bytes"])
    ]


def with_true_sizes(folder: Path, version: int, actions: list[dict[str, Any]], scratch: Path) -> DeltaTable:
    """Links to the table, in `scratch`, with one more commit."""
    (log := scratch / "_delta_log").mkdir()
    history = [path for path in (folder / log.name).glob("[0-9]*") if int(path.name[:20]) <= version]
    for path in (*history, *(path for path in folder.iterdir() if path.name != log.name)):
        (scratch / path.relative_to(folder)).symlink_to(path)
    (log / f"{version + 1:020}.json").write_text("\n".join(json.dumps({"add": action}) for action in actions))
    return DeltaTable(scratch)
