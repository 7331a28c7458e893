// A served page fetches itself again when the store changes. A report has no server, so it sorts and filters here.
"use strict";

const POLL_MS = 1500;
const filter = document.getElementById("filter");
let latestRequest = 0;

async function refresh() {
  const request = ++latestRequest;
  const response = await fetch(location.href);
  const fresh = new DOMParser().parseFromString(await response.text(), "text/html");
  if (!response.ok || request !== latestRequest) return;
  for (const part of document.querySelectorAll("[data-live]")) {
    const replacement = fresh.getElementById(part.id);
    if (replacement && replacement.innerHTML !== part.innerHTML) part.replaceWith(replacement);
  }
  document.body.dataset.revision = fresh.body.dataset.revision;
}

async function poll() {
  try {
    if (!document.hidden) {
      const revision = await (await fetch("/revision")).text();
      const isSelecting = !getSelection().isCollapsed;
      if (revision !== document.body.dataset.revision && !isSelecting) await refresh();
    }
    document.getElementById("connection").hidden = true;
  } catch {
    document.getElementById("connection").hidden = false;
  }
  setTimeout(poll, POLL_MS);
}

function filterOnServer() {
  history.replaceState(null, "", `?${new URLSearchParams(new FormData(filter))}#candidates`);
  refresh();
}

function filterHere() {
  const needle = filter.elements.search.value.trim().toLowerCase();
  for (const row of document.querySelectorAll("tr[data-is]")) {
    const isShown = row.dataset.is.split(" ").includes(filter.elements.show.value);
    row.hidden = !(isShown && row.textContent.toLowerCase().includes(needle));
  }
}

function sortHere(heading) {
  const sign = heading.ariaSort === "ascending" ? -1 : 1;
  const body = heading.closest("table").tBodies[0];
  const compare = (one, other) =>
    (one.dataset.group ?? 0) - (other.dataset.group ?? 0) ||
    ("key" in one.dataset ? one.dataset.key - other.dataset.key : one.textContent.localeCompare(other.textContent));
  const place = heading.cellIndex;
  body.append(...[...body.rows].sort((one, other) => sign * compare(one.cells[place], other.cells[place])));
  for (const other of heading.parentElement.cells) other.ariaSort = null;
  heading.ariaSort = sign > 0 ? "ascending" : "descending";
}

const isServed = document.body.classList.contains("served");
if (isServed && document.querySelector("[data-live]")) setTimeout(poll, POLL_MS);
filter?.addEventListener("input", isServed ? filterOnServer : filterHere);
filter?.addEventListener("submit", (event) => event.preventDefault());
document.addEventListener("click", async (event) => {
  if (event.target.matches("[data-sort]") && !isServed) {
    event.preventDefault();
    sortHere(event.target.closest("th"));
  } else if (event.target.matches("[data-copy]")) {
    await navigator.clipboard.writeText(event.target.previousElementSibling.textContent);
    event.target.textContent = "Copied";
  }
});
