// Shows the page that the address names, and keeps it fresh.
"use strict";

const REFRESH_MS = 1000;
const token = new URLSearchParams(location.search).get("token");
let visit = 0;

async function load(path, query) {
  const response = await fetch(`api/${path}?${new URLSearchParams({ ...query, token })}`);
  if (response.status === 403) throw new Error("The board has a new address. Open the one that it printed.");
  const data = await response.json();
  if (!response.ok) throw new Error(data.error);
  return data;
}

// A slow answer is followed by a long pause, so that the board takes little from the runs.
async function keepShowing(path, query, showData) {
  for (const own = visit; own === visit; ) {
    const began = performance.now();
    if (!document.hidden) {
      try {
        const data = await load(path, query());
        if (own !== visit) return;
        showData(data);
        show(byId("problem"));
      } catch (error) {
        if (own === visit) show(byId("problem"), error instanceof TypeError ? "The board does not answer. Trying again…" : error.message);
      }
    }
    await new Promise((wake) => setTimeout(wake, Math.max(REFRESH_MS, Math.min(5 * (performance.now() - began), 5 * REFRESH_MS))));
  }
}

function route() {
  visit += 1;
  const place = new URLSearchParams(location.hash.slice(1));
  const [name, filter] = [place.get("run"), place.get("filter") ?? ""];
  document.title = name ?? "ding_like";
  byId("overview").hidden = name !== null;
  if (name !== byId("run").dataset.name) byId("run").hidden = true;
  if (name !== null) {
    const query = () => ({ name, metric: byId("metric")?.value ?? "", node: byId("node").value });
    keepShowing("run", query, (run) => {
      [byId("run").hidden, byId("run").dataset.name] = [false, name];
      show(byId("root"), run.root);
      showRun(run);
    });
    return;
  }
  if (byId("filter").value !== filter) byId("filter").value = filter;
  keepShowing("runs", () => ({ filter }), (data) => {
    show(byId("root"), data.root);
    showOverview(data);
  });
  keepShowing("returns", () => ({ filter }), showReturns);
}

let typing;
byId("filter").oninput = ({ target }) => {
  history.replaceState(null, "", `#${new URLSearchParams({ filter: target.value })}`);
  clearTimeout(typing);
  typing = setTimeout(route, 200);
};
byId("run").onchange = route;
window.onhashchange = route;
route();
