document.title = "jfmerge";
document.querySelector(".navbar a[href='jfmerge']").parentNode.classList.add("active");
const [overview, lost, paused, pause, time] =
  ["overview", "lost", "paused", "pause", "time"].map(id => document.getElementById(id));
let isHeld = false;

// Changes only what differs. New elements would lose the scrolling, the focus and what is open.
function update(shown, wanted) {
  if (shown.nodeType !== Node.ELEMENT_NODE) {
    if (shown.nodeValue !== wanted.nodeValue) shown.nodeValue = wanted.nodeValue;
    return;
  }
  for (const name of new Set([...shown.getAttributeNames(), ...wanted.getAttributeNames()])) {
    const value = wanted.getAttribute(name);
    if (name === "open" || value === shown.getAttribute(name)) continue;
    if (value === null) shown.removeAttribute(name);
    else shown.setAttribute(name, value);
  }
  if (shown.matches("table, tbody")) {
    // Otherwise every row after a new one would be moved past the line breaks between them.
    for (const child of [...wanted.childNodes]) if (!child.tagName) child.remove();
  }
  const kindOf = node => `${node.nodeName} ${node.dataset?.key ?? ""}`, unused = new Map();
  for (const child of shown.childNodes) {
    unused.set(kindOf(child), [...unused.get(kindOf(child)) ?? [], child]);
  }
  const children = [...wanted.childNodes].map(child => {
    const kept = unused.get(kindOf(child))?.shift();
    if (kept) update(kept, child);
    return kept ?? child;
  });
  for (const child of [...unused.values()].flat()) child.remove();
  children.forEach((child, n) => {
    if (shown.childNodes[n] !== child) shown.insertBefore(child, shown.childNodes[n] ?? null);
  });
}

// Keeps the first job that is in sight where it is, while jobs come and go above it.
function inPlace(change) {
  const jobs = scrollY ? [...overview.querySelectorAll("tbody[data-key]")] : [];
  const stateOf = job => job.querySelector(".state").textContent;
  const places = jobs.map(job => [job, job.getBoundingClientRect(), stateOf(job)]);
  change();
  // A job whose state has changed has gone to another part of the list.
  const [job, before] = places.find(([job, box, state]) =>
    box.bottom > 0 && box.top < innerHeight && job.isConnected && stateOf(job) === state) ?? [];
  if (job) scrollBy(0, job.getBoundingClientRect().top - before.top);
}

// Someone may be copying an id or an error.
function showPause() {
  const isSelected = !getSelection().isCollapsed;
  paused.hidden = !(isHeld || isSelected);
  paused.textContent = isHeld ? "Paused." : "Paused while text is selected.";
  pause.textContent = paused.hidden ? "Pause" : "Resume";
}

async function refresh() {
  try {
    const options = { cache: "no-store", signal: AbortSignal.timeout(10000) };
    const reply = await fetch("jfmerge/overview", options), html = await reply.text();
    lost.hidden = reply.ok;
    if (!reply.ok || !paused.hidden) return;
    const wanted = overview.cloneNode();
    wanted.innerHTML = html;
    inPlace(() => update(overview, wanted));
    showTime();
  } catch {
    lost.hidden = false;
  }
}

function showTime() {
  time.textContent = new Date().toLocaleTimeString("en-GB");
}

document.addEventListener("selectionchange", showPause);
pause.addEventListener("mousedown", event => event.preventDefault());
pause.addEventListener("click", () => {
  isHeld = paused.hidden;
  getSelection().removeAllRanges();
  showPause();
});
overview.addEventListener("click", ({ target }) => {
  if (!target.matches(".path button")) return;
  // Unlike navigator.clipboard, this also works on a page without TLS on another machine.
  getSelection().selectAllChildren(target.previousElementSibling);
  if (document.execCommand("copy")) {
    getSelection().removeAllRanges();
    target.textContent = "Copied";
  }
});
showTime();
(async () => {
  for (;;) {
    await new Promise(resume => setTimeout(resume, 1000));
    if (!document.hidden) await refresh();
  }
})();
