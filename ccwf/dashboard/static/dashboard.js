// Asks the dashboard what is new, and changes only those nodes of the page that differ. The others stay in place,
// and with them the reader's scroll position, selection and zoom.
const INTERVAL = 1000; // milliseconds between an answer and the next question
const PATIENCE = 8000; // milliseconds without an answer, after which the page says so

const parts = { now: null, report: null }; // the HTML of each part that is not yet wholly shown
let version = "";
let updated = null; // when the last good answer came
let dragging = false;
addEventListener("pointerdown", (event) => (dragging = event.button === 0), true);
for (const end of ["pointerup", "pointercancel", "blur"]) addEventListener(end, () => (dragging = false));

// The children by keys that stay the same while their values change: a row's own key, or a heading.
function keyed(parent) {
  const counts = new Map();
  return new Map(
    [...parent.childNodes].map((node) => {
      const heading = node.matches?.("h2, h3") ? node : node.querySelector?.(":scope > h3");
      const name = node.dataset?.key ?? node.dataset?.name ?? `${node.nodeName} ${node.classList?.[0]} ${heading?.textContent}`;
      counts.set(name, (counts.get(name) ?? 0) + 1);
      return [`${name} ${counts.get(name)}`, node];
    }),
  );
}

// Makes the children of `shown` like those of `wanted`. What the reader has selected is left as it is, and then
// this returns false.
function patch(shown, wanted) {
  const selection = getSelection();
  const isSelected = (node) => !selection.isCollapsed && selection.getRangeAt(0).intersectsNode(node);
  const have = keyed(shown);
  const want = keyed(wanted);
  let whole = true;
  for (const [key, node] of have) {
    if (want.has(key)) continue;
    if (isSelected(node)) whole = false;
    else remove(node);
  }
  let previous = null;
  for (const [key, node] of want) {
    const old = have.get(key);
    const isInPlace = old && (!previous || previous.compareDocumentPosition(old) & Node.DOCUMENT_POSITION_FOLLOWING);
    if (!isInPlace) shown.insertBefore(old ?? node, previous ? previous.nextSibling : shown.firstChild);
    previous = old ?? node;
    if (!old || old.classList?.contains("plot") || old.isEqualNode(node)) continue;
    if (old.nodeType === Node.ELEMENT_NODE) {
      for (const { name, value } of node.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
      whole = patch(old, node) && whole;
    } else if (isSelected(old) && shown.nodeName !== "SCRIPT") whole = false;
    else old.data = node.data;
  }
  return whole;
}

function remove(node) {
  node.querySelectorAll?.(".plot").forEach((plot) => Plotly.purge(plot));
  node.remove();
}

function show() {
  if (dragging) return; // drawing would cut short a zoom or a selection that is being made
  for (const [id, html] of Object.entries(parts)) {
    if (html === null) continue;
    const template = document.createElement("template");
    template.innerHTML = html;
    if (patch(document.getElementById(id), template.content)) parts[id] = null;
  }
  for (const plot of document.querySelectorAll(".plot")) {
    const values = plot.nextElementSibling.textContent;
    if (plot.drawnFrom !== values) draw(plot);
    plot.drawnFrom = values;
  }
  const title = document.querySelector("h1")?.textContent;
  if (title) document.title = `${title} - ccwf`;
}

function complain(problem) {
  const banner = document.getElementById("problem");
  const age = updated ? ` What you see is from ${updated.toISOString().slice(0, 19).replace("T", " ")} UTC.` : "";
  if (problem && banner.textContent !== problem + age) banner.textContent = problem + age;
  banner.hidden = !problem;
  document.body.classList.toggle("stale", Boolean(problem));
}

async function ask() {
  const query = new URLSearchParams(location.search);
  query.set("version", version);
  const waiting = setTimeout(() => complain("The server has not answered yet."), PATIENCE);
  try {
    const response = await fetch(`${document.body.dataset.live}?${query}`);
    if (response.status === 403) return { problem: "The dashboard was started anew. Open the address that it printed." };
    return response.ok ? await response.json() : { problem: "The dashboard has failed. Its terminal says why." };
  } catch {
    return { problem: "The dashboard has stopped. Start 'ccwf dashboard' again, and open the address that it prints." };
  } finally {
    clearTimeout(waiting);
  }
}

async function refresh() {
  try {
    if (document.hidden && updated) return;
    const update = await ask();
    if (!update.problem) updated = new Date();
    complain(update.problem);
    version = update.version ?? version;
    for (const id in parts) parts[id] = update[id] ?? parts[id];
    show();
  } finally {
    setTimeout(refresh, INTERVAL);
  }
}
refresh();
