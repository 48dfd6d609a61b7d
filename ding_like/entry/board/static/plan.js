// The plan as a sequence diagram: a column for each role, and from top to bottom the stages of one iteration.
"use strict";

const PLAN = { box: 190, gap: 50, row: 30, arrow: 34, head: 52, letter: 6.4 };

const cut = (text, width) => {
  const most = Math.floor(width / PLAN.letter);
  return text.length > most ? `${text.slice(0, most - 1)}…` : text;
};

function planPicture(stages, nodes) {
  const isSection = (stage) => "ticket" in stage;
  const roles = [...new Set([stages.find((stage) => !isSection(stage)), ...stages].filter(Boolean).map(({ role }) => role))];
  const middleOf = (role) => PLAN.box / 2 + 1 + roles.indexOf(role) * (PLAN.box + PLAN.gap);
  const label = (x, y, text, width, kind) => svg("text", { x, y, class: kind }, svg("title", {}, text), cut(text, width));
  const parts = [];
  let y = PLAN.head;

  function box(role, name) {
    const x = middleOf(role);
    parts.push(svg("rect", { x: x - PLAN.box / 2, y, width: PLAN.box, height: PLAN.row - 6, rx: 6, class: `role-${roles.indexOf(role) % 4}` }));
    parts.push(label(x, y + 16, name, PLAN.box - 10, "name"));
    y += PLAN.row;
  }

  function arrow(from, to, text, isDashed) {
    const [start, end, level] = [middleOf(from), middleOf(to), y + PLAN.arrow - 12];
    const back = end + 7 * Math.sign(start - end);
    parts.push(svg("path", { d: `M${start} ${level}H${end}`, class: isDashed ? "arrow dashed" : "arrow" }));
    parts.push(svg("path", { d: `M${back} ${level - 4}L${end} ${level}L${back} ${level + 4}`, class: "arrow" }));
    parts.push(label((start + end) / 2, level - 6, text, Math.abs(end - start) + 30, "fields"));
    y += PLAN.arrow;
  }

  for (const stage of stages) {
    if (isSection(stage)) arrow(roles[0], stage.role, stage.ticket.join(", ") || "a ticket");
    for (const name of stage.middleware) box(stage.role, name);
    if (!isSection(stage)) continue;
    const timing = stage.awaited ? (stage.lag ? `lag ${stage.lag}: ` : "") : "not waited for: ";
    arrow(stage.role, roles[0], timing + (stage.reply.join(", ") || "a reply"), !stage.awaited || stage.lag > 0);
  }

  const columns = roles.flatMap((role) => {
    const ids = nodes.filter((node) => node.roles.includes(role)).map((node) => node.node_id);
    return [
      svg("path", { d: `M${middleOf(role)} ${PLAN.head - 10}V${y}`, class: "lifeline" }),
      label(middleOf(role), 16, role, PLAN.box, "role"),
      label(middleOf(role), 33, ids.length ? `node${ids.length > 1 ? "s" : ""} ${ids.join(", ")}` : "", PLAN.box, "fields"),
    ];
  });
  const width = middleOf(roles.at(-1)) + PLAN.box / 2 + 1;
  return svg("svg", { viewBox: `0 0 ${width} ${y}`, style: `max-width: ${width}px`, role: "img" }, columns, parts);
}
