// The first page: sweeps, returns and the table of runs.
"use strict";

const STATUSES = ["running", "failed", "killed", "unreadable", "interrupted", "waiting", "finished", "pruned"];
const order = { column: "Status", isReversed: false };
let overview = null;

const COLUMNS = {
  Run: { sort: (run) => run.name, cell: (run) => html("a", { href: runLink(run.name), title: run.name }, run.name) },
  Status: {
    sort: (run) => STATUSES.indexOf(run.status),
    cell: (run) => [
      badge(run.status),
      run.ailing && badge("dead", "node down"),
      run.restarts > 0 && badge("interrupted", `${run.restarts} restart${run.restarts > 1 ? "s" : ""}`),
    ],
  },
  Steps: { sort: (run) => -run.steps, cell: (run) => [hasBudget(run) && bar(run.steps / run.budget, run.status), count(run.steps)] },
  Return: { sort: (run) => -(run.eval_return ?? -Infinity), cell: (run) => score(run.eval_return), isNumber: true },
  Time: { sort: (run) => -run.wall_s, cell: (run) => duration(run.wall_s), isNumber: true },
  Algorithm: { sort: (run) => run.algo ?? "", cell: (run) => run.algo },
  Env: { sort: (run) => run.env ?? "", cell: (run) => run.env },
  Settings: {
    sort: (run) => run.settings,
    cell: (run) => html("span", { class: "muted", title: run.error ?? run.settings }, run.error ?? run.settings),
  },
};

const compared = (a, b) => (typeof a === "string" ? a.localeCompare(b, "en", { numeric: true }) : a - b || 0);

const badgesOf = (counts) => STATUSES.filter((status) => counts[status]).map((status) => badge(status, `${counts[status]} ${status}`));

function showOverview(data) {
  overview = data;
  const isEmpty = !Object.keys(data.counts).length && !data.sweeps.length;
  [byId("empty").hidden, byId("filled").hidden] = [!isEmpty, isEmpty];
  show(byId("counts"), badgesOf(data.counts));
  show(byId("sweeps"), data.sweeps.map(sweepCard));
  showRuns();
}

function sweepCard(sweep) {
  const kind = sweep.trials ? `A search of ${sweep.trials} trials` : "A grid";
  return html(
    "section",
    { class: "card sweep" },
    html("h2", {}, html("a", { href: `#${new URLSearchParams({ filter: sweep.prefix })}` }, sweep.name), badge(sweep.status)),
    html("p", { class: "muted" }, `${kind} over ${sweep.keys.join(", ") || "seeds"}`),
    html("p", { class: "progress" }, bar(sweep.progress, sweep.status), percent(sweep.progress)),
    html("p", {}, badgesOf(sweep.counts)),
    sweep.errors.map(({ name, error }) => html("p", { class: "error", title: error }, `${name}: ${error.split("\n")[0]}`)),
  );
}

function showRuns() {
  const key = COLUMNS[order.column].sort;
  const sign = order.isReversed ? -1 : 1;
  const runs = overview.runs.toSorted((a, b) => sign * compared(key(a), key(b)) || compared(a.name, b.name));
  const kindOf = (column) => ({ class: column.isNumber ? "number" : "" });
  const heads = Object.entries(COLUMNS).map(([name, column]) => {
    const sort = name !== order.column ? "none" : order.isReversed ? "descending" : "ascending";
    return html("th", { ...kindOf(column), "aria-sort": sort }, html("button", { onclick: () => sortBy(name) }, name));
  });
  const rows = runs.map((run) => html("tr", {}, Object.values(COLUMNS).map((column) => html("td", kindOf(column), column.cell(run)))));
  const none = html("tr", {}, html("td", { colspan: heads.length, class: "muted" }, "No run matches."));
  show(byId("runs"), html("thead", {}, html("tr", {}, heads)), html("tbody", {}, rows.length ? rows : none));
}

function sortBy(column) {
  Object.assign(order, { column, isReversed: column === order.column && !order.isReversed });
  showRuns();
}

function showReturns({ charts }) {
  const heading = ({ title, lines }) => [
    title,
    html("span", { class: "muted" }, lines.some(({ runs }) => runs.length > 1) ? "Evaluation return: IQM and 95% interval" : "Evaluation return"),
  ];
  showCharts(byId("returns"), charts.map((chart) => ({ key: chart.title, heading: heading(chart), lines: chart.lines })));
}
