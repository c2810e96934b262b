import re
from pathlib import Path

from schemas.problems import Code
from schemas.settings import SIMPLE_SETTINGS


def test_every_setting_is_documented():
    page = (Path(__file__).parent.parent / "docs/settings.md").read_text()
    assert [name for name in SIMPLE_SETTINGS if f"| `{name}` |" not in page] == []


def test_the_runbook_has_one_entry_for_each_error_with_its_class():
    page = (Path(__file__).parent.parent / "docs/runbook.md").read_text()
    entries = re.findall(r"^### (.+)\n\n(\w+)\.", page, re.MULTILINE)
    assert entries == [(code, code.error_class.title()) for code in Code]
