// A served page fetches itself again when the store changes. A report has no server, so it sorts and filters here.
"use strict";

const POLL_MS = 1500;
const NOT_ANSWERING = "The server is not answering.";
const RESTARTED = "The server was restarted. Open the new link that it printed.";
const PAUSED = "There is news. The selected part updates when you deselect it.";
const filter = document.getElementById("filter");
const reviewForm = document.getElementById("review-form");
let latestRequest = 0;

function announce(id, message) {
  const element = document.getElementById(id);
  if (element.textContent !== message) element.textContent = message;
  element.hidden = !message;
}

async function documentOf(response) {
  return new DOMParser().parseFromString(await response.text(), "text/html");
}

function holdsSelection(part) {
  const selection = getSelection();
  return !selection.isCollapsed && selection.getRangeAt(0).intersectsNode(part);
}

function replaceKeepingScroll(part, replacement) {
  const positions = [...part.querySelectorAll(".card")].map((card) => [card.scrollLeft, card.scrollTop]);
  part.replaceWith(replacement);
  replacement.querySelectorAll(".card").forEach((card, index) => card.scrollTo(...(positions[index] ?? [0, 0])));
}

// Replacing a part would drop a selection in it, so that part waits, unless the user asked for the change.
async function refresh({ sparesSelection = false } = {}) {
  const request = ++latestRequest;
  const response = await fetch(location.href);
  const fresh = await documentOf(response);
  if (!response.ok || request !== latestRequest) return;
  let isBehind = false;
  for (const part of document.querySelectorAll("[data-live]")) {
    const replacement = fresh.getElementById(part.id);
    if (!replacement || replacement.innerHTML === part.innerHTML) continue;
    if (sparesSelection && holdsSelection(part)) isBehind = true;
    else replaceKeepingScroll(part, replacement);
  }
  document.body.dataset.revision = isBehind ? "" : fresh.body.dataset.revision;
  announce("paused", isBehind ? PAUSED : "");
}

async function poll() {
  try {
    if (!document.hidden) {
      const response = await fetch("/revision");
      announce("connection", response.ok ? "" : response.status === 403 ? RESTARTED : await problemIn(response));
      const isStale = response.ok && (await response.text()) !== document.body.dataset.revision;
      if (isStale) await refresh({ sparesSelection: true });
    }
  } catch {
    announce("connection", NOT_ANSWERING);
  }
  setTimeout(poll, POLL_MS);
}

async function problemIn(response) {
  const page = await documentOf(response);
  return (page.getElementById("problem") ?? page.body).textContent;
}

// Why it was not stored, or nothing if it was.
async function post(form, button) {
  try {
    const body = new URLSearchParams(new FormData(form, button));
    const response = await fetch(form.action, { method: "POST", body });
    return response.ok ? "" : response.status === 403 ? RESTARTED : await problemIn(response);
  } catch {
    return NOT_ANSWERING;
  }
}

// A half-written comment outlives its page: another diff, a reload, or a new link after a restart.
function watchReviewForm(form) {
  const { comment } = form.elements;
  const draft = `draft:${form.getAttribute("action")}`;
  let isSending = false;
  comment.value ||= localStorage.getItem(draft) ?? "";
  comment.addEventListener("input", () => localStorage.setItem(draft, comment.value));
  // The first click of two may have been answered by the time of the second.
  form.addEventListener("click", (event) => {
    if (event.detail > 1 && event.target.matches("button")) event.preventDefault();
  });
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    if (isSending) return;
    isSending = comment.readOnly = true;
    const problem = await post(form, event.submitter);
    isSending = comment.readOnly = false;
    announce("unsent", problem && `${problem} Your review is not stored yet. The comment is kept, so send it again.`);
    if (problem) return;
    comment.value = "";
    localStorage.removeItem(draft);
    await refresh();
  });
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
  const compare = (left, right) =>
    (left.dataset.group ?? 0) - (right.dataset.group ?? 0) ||
    ("key" in left.dataset ? left.dataset.key - right.dataset.key : left.textContent.localeCompare(right.textContent));
  const place = heading.cellIndex;
  body.append(...[...body.rows].sort((left, right) => sign * compare(left.cells[place], right.cells[place])));
  for (const other of heading.parentElement.cells) other.ariaSort = null;
  heading.ariaSort = sign > 0 ? "ascending" : "descending";
}

const isServed = document.body.classList.contains("served");
if (isServed && document.querySelector("[data-live]")) setTimeout(poll, POLL_MS);
if (reviewForm) watchReviewForm(reviewForm);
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
