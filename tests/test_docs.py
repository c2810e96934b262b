from pathlib import Path

from schemas.settings import SIMPLE_SETTINGS


def test_every_setting_is_documented():
    page = (Path(__file__).parent.parent / "docs/settings.md").read_text()
    assert [name for name in SIMPLE_SETTINGS if f"| `{name}` |" not in page] == []
