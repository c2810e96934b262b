"""The figures of `status`, as metrics and on the page, and the dashboard and alerts that use them."""

import json
import re
import shutil
from pathlib import Path

import httpx
import promql_parser
import pytest
import yaml
from playwright.sync_api import expect, sync_playwright
from prometheus_client.parser import text_string_to_metric_families

from producer.notes import Tally
from schemas.control import Cut, Position
from schemas.policy import Policy
from tests.support.pipeline import eventually

MONITORING = Path(__file__).parent.parent / "infra/monitoring"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic", "--disable-sync"]
WEEK = 7 * 86400


def scrape(pipeline):
    return httpx.get(f"http://{pipeline.address}/metrics", trust_env=False).text


def metrics_of(pipeline, **labels):
    samples = (each for family in text_string_to_metric_families(scrape(pipeline)) for each in family.samples)
    return {
        ".".join(
            [each.name, *(each.labels[key] for key in ("state", "position", "code") if key in each.labels)]
        ): each.value
        for each in samples
        if each.labels.get("table") == labels.get("table")
    }


def test_a_paused_table_shows_its_lag_queue_and_retention(schema):
    pipeline, name = schema.pipeline, f"{schema.name}.t"
    schema.begin("create table t (id int primary key, n numeric(4)); insert into t values (0, 'NaN')")
    pipeline.change_tables("pause", name)
    schema.play("insert into t select generate_series(1, 100)")
    eventually(lambda: schema.table()["events_per_second"] > 0)
    table = eventually(lambda: (now := schema.table())["lag_seconds"] > 2 and now["retention_seconds_left"] and now)
    assert table["retention_seconds_left"] == pytest.approx(WEEK - table["lag_seconds"], abs=table["lag_seconds"] + 1)
    assert table["retention_seconds_left"] < WEEK and 30 * 100 < table["queued_bytes"] < 80 * 100
    found = metrics_of(pipeline, table=name)
    wanted = {
        "state.PAUSED": 1,
        "state.STREAMING": 0,
        "rows": 1,
        "events_total": 100,
        "queued_events": 100,
        "rescued_values": 1,
    }
    assert {key: found[f"walbrook_table_{key}"] for key in wanted} == wanted
    assert re.search(rf"{name} +PAUSED +1 .* 100 \(\d\.\d kB\) +7 d", pipeline.cli("status").stdout)

    pipeline.change_tables("resume", name)
    assert [schema.assert_equal()["t"][field] for field in ("lag_seconds", "queued_bytes")] == [0, 0]
    whole = eventually(lambda: "walbrook_pipeline_held_wal_bytes" in (now := metrics_of(pipeline)) and now)
    positions = [whole[f"walbrook_pipeline_lsn.{each}"] for each in ("applied", "flushed", "written")]
    assert positions == sorted(positions) and positions[0] > 0 and whole["walbrook_pipeline_held_wal_bytes"] > 0


def test_a_long_backlog_stays_short_and_never_hides_lag(shared):
    class Table:
        parts, live_copies, generation, start = {}, {}, 0, Position(0, 0, ())
        policy = Policy()

    position = Table.start
    for cut in range(1, 1000):
        position = Tally(first=(cut, cut)).added_to(position, Table, Cut(cut, 0), None, held=False, acked=0)
    assert len(position.backlog) <= 12
    for acked in range(999):
        assert acked - 200 < next(each for each in position.backlog if each.cut > acked).committed_at <= acked + 1


def test_the_dashboard_and_alerts_are_valid_and_name_only_metrics_that_exist(shared):
    exposed = scrape(shared)
    known = set(re.findall(r"^# TYPE (\w+)", exposed, re.MULTILINE))
    for file in MONITORING.iterdir():
        named = set(re.findall(r"walbrook_\w+", file.read_text()))
        assert named and named <= known, file
    panels = json.loads((MONITORING / "dashboard.json").read_text())["panels"]
    queries = [target["expr"].replace("$__rate_interval", "1m") for panel in panels for target in panel["targets"]]
    (group,) = yaml.safe_load((MONITORING / "alerts.yml").read_text())["groups"]
    for query in (*queries, *(rule["expr"] for rule in group["rules"])):
        promql_parser.parse(query)


def test_the_page_plots_and_steers_a_table_whose_name_is_markup(schema):
    pipeline, name = schema.pipeline, "<img src=x onerror=alert(1)>"
    schema.begin(f'create table "{name}" (id int primary key); insert into "{name}" select generate_series(1, 1234)')
    origin, faults, requests = f"http://{pipeline.address}", [], []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET).new_page()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda message: faults.append(message.text))
        page.on("request", lambda request: requests.append(request.url))
        page.on("dialog", lambda dialog: dialog.accept() if dialog.type == "confirm" else faults.append(dialog.message))
        expect.set_options(timeout=120_000)
        page.goto(origin)
        row = page.locator("tbody", has_text=name)
        expect(row.locator("[data-show=rows]")).to_have_text("1,234")

        row.get_by_role("button", name="Pause").click()
        expect(row.locator(".state")).to_have_text("PAUSED")
        schema.play(f'delete from "{name}" where id <= 34')
        expect(row.locator("[data-show=queued]")).to_contain_text("34 (")
        expect(page.locator(".rate polyline")).to_have_attribute("points", re.compile(r",(?!100\b)[\d.]+$"))
        row.get_by_role("button", name="Resume").click()
        expect(row.locator("[data-show=rows]")).to_have_text("1,200")
        row.get_by_role("button", name="Resync").click()
        expect(row.locator("[data-show=copies]")).to_have_text("2")

        page.get_by_role("button", name="Pause pipeline").click()
        expect(row.locator(".state")).to_have_text("PAUSED")
        page.get_by_role("button", name="Resume pipeline").click()
        expect(row.locator(".state")).to_have_text("STREAMING")
        schema.play("create table log (n int)")
        expect(page.locator("tbody", has_text=f"{schema.name}.log")).to_contain_text("REPLICA IDENTITY FULL")
        page.get_by_label("Filter tables").fill("onerror")
        expect(page.locator("tbody")).to_have_count(1)
    assert faults == [] and all(url.startswith(origin) for url in requests)
