import re
from pathlib import Path

from schemas.problems import Code
from scripts.reference import regenerated

DOCS = Path(__file__).parent.parent / "docs"


def test_the_generated_parts_are_current():
    """Otherwise run scripts/reference.py."""
    for page in (path.read_text() for path in DOCS.glob("*.md")):
        assert page == regenerated(page)


def test_every_link_within_the_docs_leads_somewhere():
    def anchors(path):
        titles = re.findall(r"^#+ (.+)", path.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}

    for page in (*DOCS.glob("*.md"), *DOCS.parent.glob("*.md")):
        for file, anchor in re.findall(r"\]\((?!http)([^#)]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / (file or page.name)
            assert target.exists() and (not anchor or anchor in anchors(target)), f"{page.name}: {file}#{anchor}"


def test_the_runbook_has_one_entry_for_each_error_with_its_class():
    page = (DOCS / "runbook.md").read_text()
    entries = re.findall(r"^### (.+)\n\n(\w+)\.", page, re.MULTILINE)
    assert entries == [(code, code.error_class.title()) for code in Code]
