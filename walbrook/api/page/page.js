// Names and errors come from the database, so they only ever become text nodes.
import { drawChart } from "./chart.js";
import { count, duration, position, size } from "./format.js";

const REFRESH_MILLISECONDS = 2000, HISTORY_SECONDS = 1800;
const byId = (id) => document.getElementById(id);
const histories = new Map();
let heardUntil = 0, latest = [];

async function call(method, path, body) {
  // Without the login that the page's own address may hold, which fetch refuses.
  const url = new URL(`../${path}`, location.origin + location.pathname);
  const response = await fetch(url, { method, headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) })
    .catch(() => Promise.reject(new Error("The worker does not answer.")));
  const answer = await response.json().catch(() => null);
  if (!response.ok) throw new Error(answer?.message ?? `The worker answers ${response.status}.`);
  return answer;
}

function say(id, message = "") {
  byId(id).textContent = message;
  byId(id).hidden = !message;
}

function offer(button, title, isPossible, ...request) {
  button.textContent = title;
  button.disabled = !isPossible;
  button.onclick = async () => {
    if (button.dataset.question && !confirm(button.dataset.question)) return;
    await call(...request).then(() => say("refusal"), (error) => say("refusal", error.message));
    await refresh();
  };
}

function show(root, texts) {
  for (const [name, text] of Object.entries(texts)) {
    const element = root.querySelector(`[data-show=${name}]`);
    // Writing the same text again would undo the reader's selection.
    if (element.dataset.value !== text) element.textContent = element.dataset.value = text;
  }
}

/** Keeps one element for each item, in their order, so that a refresh takes no click or focus away. */
function mirror(parent, template, items, fill) {
  const blank = byId(template).content.firstElementChild;
  const old = new Map([...parent.querySelectorAll(`:scope > ${blank.tagName}`)].map((each) => [each.dataset.name, each]));
  let next = old.values().next().value ?? null;
  for (const item of items) {
    const key = item.name + (item.branch ?? ""), element = old.get(key) ?? blank.cloneNode(true);
    old.delete((element.dataset.name = key));
    if (element === next) next = next.nextElementSibling;
    else parent.insertBefore(element, next);
    fill(element, item);
  }
  old.forEach((element) => element.remove());
}

function problemText({ problem }) {
  return problem ? `${problem.cause}: ${problem.remedy} (${problem.code})` : "";
}

function copyText({ copying: copy, copy_reason: reason, state }) {
  if (!copy) return "";
  const rows = count(copy.rows) + (copy.expected_rows && state === "SNAPSHOT" ? ` of about ${count(copy.expected_rows)}` : "");
  const left = copy.seconds_left === null || state !== "SNAPSHOT" ? "" : `, ${duration(copy.seconds_left)} left`;
  return `Copied ${rows} rows (${size(copy.bytes)})${left}, since ${reason}.`;
}

function fillTable(body, table, pipeline) {
  const note = problemText(table) || table.waiting || copyText(table);
  show(body, {
    name: table.branch ? `${table.name} -> ${table.branch}` : table.name,
    state: table.state,
    rows: count(table.rows),
    rate: count(table.events_per_second),
    lag: duration(table.lag_seconds),
    queued: table.queued_events ? `${count(table.queued_events)} (${size(table.queued_bytes)})` : "0",
    retention: duration(table.retention_seconds_left),
    rescued: count(table.rescued_values),
    copies: count(table.copies),
    note,
  });
  body.classList.toggle("failing", Boolean(table.problem));
  body.querySelector(".note").hidden = !note;
  const bar = body.querySelector("progress");
  bar.hidden = !(table.state === "SNAPSHOT" && table.copying?.expected_rows);
  if (!bar.hidden) bar.value = table.copying.rows / table.copying.expected_rows;

  const request = (action) => ["POST", `tables/${action}?pipeline=${pipeline.name}`, { tables: [table.name] }];
  const [toggle, resync] = body.querySelectorAll("button"), isPaused = table.state === "PAUSED";
  offer(toggle, isPaused ? "Resume" : "Pause", pipeline.state === "RUNNING", ...request(isPaused ? "resume" : "pause"));
  offer(resync, "Resync", ["RUNNING", "PAUSED"].includes(pipeline.state), ...request("resync"));
  resync.dataset.question = `Copy all of ${table.name} from the source again?`;
}

const queueText = ({ queue_depth: depth, queue_age_seconds: age }) =>
  depth ? `Keys queued in the source: ${count(depth)}, the oldest for ${duration(age)}.` : "";

const withheldText = ({ withheld_tables: tables }) =>
  Object.keys(tables).length ? `Withheld, as they may be private: ${Object.keys(tables).join(", ")}.` : "";

function fillPipeline(section, pipeline) {
  show(section, {
    name: pipeline.name,
    state: pipeline.state,
    note: problemText(pipeline) || pipeline.waiting || `${queueText(pipeline)} ${withheldText(pipeline)}`.trim(),
    lag: duration(pipeline.lag_seconds),
    held: size(pipeline.held_wal_bytes),
    unread: size(pipeline.unread_wal_bytes),
    written: position(pipeline.written_lsn),
    flushed: position(pipeline.cut_lsn),
    applied: position(pipeline.applied_lsn),
  });
  const isHalted = ["PAUSED", "STOPPED"].includes(pipeline.state), moments = histories.get(pipeline.name) ?? [];
  const path = `connectors/${pipeline.name}/${isHalted ? "resume" : "pause"}`;
  offer(section.querySelector(".toggle"), isHalted ? "Resume pipeline" : "Pause pipeline", true, "PUT", path);
  drawChart(section.querySelector(".lag svg"), moments, "lag_seconds", duration);
  drawChart(section.querySelector(".rate svg"), moments, "events_per_second", count);
  const wanted = byId("filter").value.toLowerCase();
  const tables = pipeline.tables.filter((table) => `${table.name} ${table.state}`.toLowerCase().includes(wanted));
  mirror(section.querySelector("table"), "table", tables, (body, table) => fillTable(body, table, pipeline));
}

const draw = () => mirror(document.querySelector("main"), "pipeline", latest, fillPipeline);

async function refresh() {
  try {
    // Pipelines are sampled a moment apart, so this asks for a little of what it has.
    const [status, history] = await Promise.all([call("GET", "status"), call("GET", `history?since=${heardUntil - 10}`)]);
    for (const [name, moments] of Object.entries(history)) {
      heardUntil = Math.max(heardUntil, moments.at(-1)?.time ?? 0);
      const isKept = ({ time }) => time > heardUntil - HISTORY_SECONDS && time < (moments[0]?.time ?? Infinity);
      histories.set(name, [...(histories.get(name) ?? []).filter(isKept), ...moments]);
    }
    latest = status.pipelines;
    byId("empty").hidden = latest.length > 0;
    say("outage");
    draw();
  } catch (error) {
    say("outage", error.message);
  }
  document.body.classList.toggle("stale", !byId("outage").hidden);
}

async function keepRefreshing() {
  if (!document.hidden) await refresh();
  setTimeout(keepRefreshing, REFRESH_MILLISECONDS);
}

byId("filter").oninput = window.onresize = draw;
keepRefreshing();
