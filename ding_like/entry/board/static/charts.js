// Learning curves, drawn by Plotly.
"use strict";

const COLOURS = ["#3b82f6", "#f97316", "#10b981", "#d946ef", "#eab308", "#06b6d4"];
const OTHERS = "#94a3b8";

// Plotly reads a few HTML tags in its texts.
const asText = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

function tracesOf(line, place) {
  const colour = COLOURS[place];
  const middle = {
    x: line.steps,
    y: line.iqm,
    mode: line.steps.length === 1 ? "markers" : "lines",
    line: { color: colour ?? OTHERS, width: colour ? 2 : 1 },
    opacity: colour ? 1 : 0.3,
    meta: asText(line.label ?? "").replaceAll(", ", "<br>"),
    hovertemplate: `<b>%{y:.4~r}</b> at %{x:.3~s} steps${line.label ? "<br>%{meta}" : ""}<extra></extra>`,
  };
  if (!colour || !(line.runs?.length > 1)) return [middle];
  const x = [...line.steps, ...line.steps.toReversed()];
  const y = [...line.high, ...line.low.toReversed()];
  return [middle, { x, y, mode: "none", fill: "toself", fillcolor: `${colour}26`, hoverinfo: "skip" }];
}

function legendOf(lines) {
  const entry = (colour, text) => html("li", { title: text }, html("i", { style: `background: ${colour}` }), text);
  const label = ({ label, runs }) => (runs.length > 1 ? `${label} (${runs.length} runs)` : label);
  const named = lines.slice(0, COLOURS.length).map((line, place) => entry(COLOURS[place], label(line)));
  const rest = lines.length - COLOURS.length;
  return [...named, rest > 0 && entry(OTHERS, `${rest} more, with lower returns`)];
}

// Each chart has a `key`, a `heading` and `lines`. Its card stays, so that a refresh keeps its zoom.
function showCharts(parent, charts) {
  for (const card of [...parent.children]) if (!charts.some(({ key }) => key === card.dataset.key)) removeChart(card);
  const cards = charts.map(
    ({ key }) =>
      [...parent.children].find((card) => card.dataset.key === key) ??
      html("section", { class: "card", "data-key": key }, html("h2"), html("div", { class: "chart" }), html("ul", { class: "legend" })),
  );
  if (cards.some((card, place) => card !== parent.children[place])) parent.replaceChildren(...cards);
  charts.forEach((chart, place) => drawChart(cards[place], chart));
}

function removeChart(card) {
  Plotly.purge(card.querySelector(".chart"));
  card.remove();
}

function drawChart(card, { heading, lines, revision = "" }) {
  const [title, area, legend] = card.children;
  show(title, heading);
  show(legend, lines[0].runs ? legendOf(lines) : []);
  const content = JSON.stringify(lines);
  if (area.content === content) return;
  area.content = content;
  const style = getComputedStyle(document.body);
  const axis = { gridcolor: style.getPropertyValue("--line"), zeroline: false, automargin: true };
  const layout = {
    margin: { l: 8, r: 8, t: 8, b: 8 },
    height: 260,
    showlegend: false,
    uirevision: revision || "kept",
    paper_bgcolor: "rgba(0, 0, 0, 0)",
    plot_bgcolor: "rgba(0, 0, 0, 0)",
    font: { color: style.getPropertyValue("--muted"), family: style.fontFamily },
    xaxis: { ...axis, rangemode: "tozero", title: { text: "steps" } },
    yaxis: { ...axis },
  };
  Plotly.react(area, lines.flatMap(tracesOf).reverse(), layout, { displayModeBar: false, responsive: true });
}
