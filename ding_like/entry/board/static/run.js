// One run's page.
"use strict";

const TITLES = { "eval/return": "Evaluation return", "collect/return": "Training return" };
const SMALLEST_SHARE = 0.005;

function showRun(run) {
  const about = [run.algo, run.env && `on ${run.env}`, run.seed != null && `with seed ${run.seed}`].filter(Boolean).join(" ");
  show(byId("run-title"), html("h1", {}, run.name), badge(run.status), html("span", { class: "muted" }, about));
  show(byId("facts"), factsOf(run));
  showCurves(run);
  showNodes(run.nodes);
  show(byId("plan"), run.plan.length ? planPicture(run.plan, run.nodes) : html("p", { class: "muted" }, "This run has stored no plan."));
  show(byId("times"), run.nodes.map(timesOf));
  show(byId("node"), run.nodes.map((node) => html("option", { value: node.node_id }, nameOf(node))));
  show(byId("config"), run.config);
  const log = byId("log");
  const follows = log.scrollTop + log.clientHeight >= log.scrollHeight - 20;
  show(log, run.log);
  if (follows) log.scrollTop = log.scrollHeight;
}

const nameOf = (node) => `node ${node.node_id}${node.roles.length ? ` (${node.roles.join(" + ")})` : ""}`;

function factsOf(run) {
  const fact = (name, value, ...more) =>
    html("section", { class: "card fact", "data-fact": name }, html("span", { class: "muted" }, name), html("b", {}, value || "–"), more);
  const speed = run.steps && run.wall_s ? run.steps / run.wall_s : null;
  const left = run.status === "running" && hasBudget(run) && speed && duration(Math.max(run.budget - run.steps, 0) / speed);
  return [
    fact("Steps", count(run.steps) + (hasBudget(run) ? ` of ${count(run.budget)}` : ""), hasBudget(run) && bar(run.steps / run.budget, run.status)),
    fact("Evaluation return", score(run.eval_return)),
    fact("Best so far", score(run.best_eval_return)),
    fact("Steps a second", count(speed)),
    fact("Time", duration(run.wall_s) + (left ? `, ${left} left` : "")),
  ];
}

function showCurves(run) {
  const charts = Object.entries(run.curves).map(([name, line]) => {
    if (name !== run.metric) return { key: name, heading: TITLES[name], lines: [line], revision: run.name };
    const options = run.metrics.map((it) => html("option", it === name ? { selected: "" } : {}, it));
    return { key: "chosen", heading: html("select", { id: "metric", "aria-label": "Metric" }, options), lines: [line], revision: run.name + name };
  });
  showCharts(byId("curves"), charts);
}

function showNodes(nodes) {
  const heads = ["Node", "Roles", "Health", "Restarts", "Host", "Pid", "Waits most for", "Now"];
  const row = (node) => {
    const wait = node.times.find(({ waits, share }) => waits && share >= SMALLEST_SHARE);
    const whom = wait && wait.what.replace(/^waiting( for )?/, "");
    const awaited = nodes.find((other) => `node ${other.node_id}` === whom);
    const waits = wait ? `${awaited ? nameOf(awaited) : whom || "others"}: ${percent(wait.share)} of its time` : "";
    const cells = [node.node_id, node.roles.join(" + "), badge(node.health), node.restarts, node.host, node.pid, waits, node.doing];
    return html("tr", {}, cells.map((cell) => html("td", {}, cell)));
  };
  show(byId("nodes"), html("thead", {}, html("tr", {}, heads.map((name) => html("th", {}, name)))), html("tbody", {}, nodes.map(row)));
}

function timesOf(node) {
  const line = ({ what, share, waits }) =>
    html("li", {}, bar(share, waits ? "waiting" : "running"), html("b", {}, percent(share)), html("span", { title: what }, what));
  const lines = node.times.filter(({ share }) => share >= SMALLEST_SHARE).map(line);
  return html("div", {}, html("h3", {}, nameOf(node)), html("ul", { class: "times" }, lines));
}
