import io
import re

from rich.console import Console

from schemas.status import CopyStatus, PipelineStatus, TableState
from walbrook.worker import watcher


def test_a_copy_shows_its_rows_rate_and_time_left(shared, monkeypatch):
    screen, clock = io.StringIO(), [0.0]
    console = Console(file=screen, force_terminal=True, color_system=None, width=120, get_time=lambda: clock[0])
    monkeypatch.setattr(watcher, "messages", console)
    status, bars = PipelineStatus.model_validate(shared.status()), watcher.Watcher()
    table = status.tables[0]
    table.state, table.table = TableState.SNAPSHOT, "[red]x\033"
    for second in range(1, 4):
        clock[0], table.copying = second, CopyStatus(rows=50_000 * second, expected_rows=500_000, bytes=0)
        bars.show([status])
    bars._bars.refresh()
    bars.close()
    assert re.search(r'"\[red]x\\x1b" .* 150,000 rows 50,000 rows/s 0:00:07', screen.getvalue())
