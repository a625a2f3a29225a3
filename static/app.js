// Keeps the page live, and adds copying, keys and choosing a time range. Every page reads well without this.
"use strict";

const POLL_MS = 400;
const COPIED_MS = 1500;
const root = document.documentElement;
root.classList.add("has-script");

// Live updates

// This counts what the person has asked for, so that a slower refresh never undoes it.
let actionCount = 0;
for (const name of ["htmx:before:request", "htmx:finally:request", "input"]) {
  document.addEventListener(name, () => actionCount++);
}

// The chart must hold still while a range is being chosen on it.
let isDragging = false;

async function refresh() {
  const version = document.getElementById("page").dataset.version;
  if (!version || document.hidden) return;
  const actionsBefore = actionCount;
  const reply = await fetch(location.href, { headers: { "Crux-Version": version } });
  const text = await reply.text();
  const isPage = reply.headers.get("content-type")?.startsWith("text/html");
  root.classList.toggle("is-lost", !isPage && reply.status !== 204);
  if (isPage && actionsBefore === actionCount && !isDragging) {
    await htmx.swap({ text, target: "#page", select: "#page", swap: "outerMorph", sourceElement: document.body });
  }
}

async function poll() {
  const began = performance.now();
  await refresh().catch(() => root.classList.add("is-lost"));
  // A page that is slow to make is asked for less often.
  setTimeout(poll, Math.max(POLL_MS, 3 * (performance.now() - began)));
}
setTimeout(poll, POLL_MS);

// The reply to Rediscover is not stored, so it stays through refreshes until a newer discovery outdates it.
function removeOutdatedReply() {
  const reply = document.querySelector("#reply [data-at]");
  const latest = document.getElementById("last-attempt");
  if (reply && latest && Number(latest.dataset.at) > Number(reply.dataset.at)) reply.remove();
}
document.addEventListener("htmx:after:swap", removeOutdatedReply);

// The waterfall

// Only the waterfall is scrolled, so that the verdict stays in view. The page moves too only if the address names a
// span, and the whole waterfall is below the window.
let revealedUrl;
function revealSelectedSpan() {
  const row = document.querySelector("#spans [aria-current]");
  if (!row || row.href === revealedUrl) return;
  revealedUrl = row.href;
  const list = row.closest("#spans");
  const isAskedFor = new URLSearchParams(location.search).has("span");
  if (isAskedFor && list.getBoundingClientRect().top + row.offsetHeight > innerHeight) {
    document.getElementById("trace").scrollIntoView();
  }
  const rowBox = row.getBoundingClientRect();
  const listBox = list.getBoundingClientRect();
  if (rowBox.top >= listBox.top && rowBox.bottom <= Math.min(listBox.bottom, innerHeight)) return;
  // The list can end below the window, and then its last rows need room after them to be scrolled into view.
  const overhang = listBox.top + parseFloat(getComputedStyle(list).maxHeight) - innerHeight;
  const isListInView = listBox.top + rowBox.height < innerHeight;
  root.style.setProperty("--room-to-scroll", `${isListInView ? Math.max(overhang, 0) : 0}px`);
  const rowsAbove = isListInView ? Math.min(3, Math.floor((innerHeight - listBox.top) / rowBox.height) - 1) : 3;
  list.scrollTop += rowBox.top - listBox.top - rowsAbove * rowBox.height;
}
revealSelectedSpan();
document.addEventListener("htmx:after:swap", revealSelectedSpan);

// Clicks

// The second half of a double click would land on whatever has taken the button's place, and take the focus too.
let wasOnceOnlyButton = false;
function ignoreSecondClick(event) {
  if (event.detail <= 1) {
    wasOnceOnlyButton = Boolean(event.target.closest("[data-once]"));
  } else if (wasOnceOnlyButton) {
    event.preventDefault();
  }
}
document.addEventListener("mousedown", ignoreSecondClick, { capture: true });
document.addEventListener("click", ignoreSecondClick, { capture: true });

// A Copy button copies what is at the address in its data-copy, or else the element before it.
async function copy({ target }) {
  const button = target.closest("[data-copy]");
  if (!button) return;
  const url = button.dataset.copy;
  const text = url ? await (await fetch(url)).text() : button.previousElementSibling.textContent;
  try {
    await navigator.clipboard.writeText(text);
  } catch {
    // There is no clipboard on a plain-HTTP host other than localhost, so the person has to copy the text.
    if (url) location.assign(url);
    else getSelection().selectAllChildren(button.previousElementSibling);
    return;
  }
  button.dataset.copied = "";
  setTimeout(() => delete button.dataset.copied, COPIED_MS);
}
document.addEventListener("click", copy);

// A time or a fingerprint stands above its row's link, so that its tooltip shows. A click on it opens the row too.
function openClickedRow({ target }) {
  if (target.closest("a, button, input, summary") || !getSelection().isCollapsed) return;
  target.closest(".rows tr")?.querySelector("a.name")?.click();
}
document.addEventListener("click", openClickedRow);

// Dragging over a list's chart, or a click on one bar, sets the time range of the list's filters.
function chooseTimeRange(press) {
  const chart = press.target.closest(".chart[data-start]");
  if (!chart || press.button !== 0) return;
  const barCount = Number(chart.dataset.bars);
  const box = chart.getBoundingClientRect();
  const highlight = chart.appendChild(document.createElementNS(chart.namespaceURI, "rect"));
  highlight.classList.add("chosen");
  highlight.setAttribute("height", "100%");
  const listening = new AbortController();

  function barUnder({ clientX }) {
    const bar = Math.floor(((clientX - box.left) / box.width) * barCount);
    return Math.min(Math.max(bar, 0), barCount - 1);
  }

  // The first bar that is chosen, and the one after the last.
  function chosenBars(event) {
    const ends = [barUnder(press), barUnder(event)];
    return [Math.min(...ends), Math.max(...ends) + 1];
  }

  function startTime(bar) {
    const time = Date.parse(chart.dataset.start) + bar * chart.dataset.barSeconds * 1000;
    return new Date(time).toISOString().replace(".000", "");
  }

  function draw(event) {
    const [first, end] = chosenBars(event);
    highlight.setAttribute("x", `${(100 * first) / barCount}%`);
    highlight.setAttribute("width", `${(100 * (end - first)) / barCount}%`);
  }

  function finish(event) {
    listening.abort();
    isDragging = false;
    highlight.remove();
    if (event.type === "pointercancel") return;
    const [first, end] = chosenBars(event);
    const form = document.getElementById("filters");
    form.since.value = startTime(first);
    form.until.value = startTime(end);
    form.requestSubmit();
  }

  isDragging = true;
  draw(press);
  document.addEventListener("pointermove", draw, { signal: listening.signal });
  document.addEventListener("pointerup", finish, { signal: listening.signal });
  document.addEventListener("pointercancel", finish, { signal: listening.signal });
}
document.addEventListener("pointerdown", chooseTimeRange);

// Keys: "/" goes to the search box, the down arrow from there to the first row, and "j" and "k" between rows.

function moveBetweenRows(focused, step) {
  const rows = [...document.querySelectorAll("#spans a, [data-rows] a.name")];
  const current = rows.includes(focused) ? focused : rows.find((row) => row.hasAttribute("aria-current"));
  const next = rows[rows.indexOf(current) + step];
  next?.focus();
  if (next?.closest("#spans")) next.click();
}

document.addEventListener("keydown", (event) => {
  const search = document.getElementById("search");
  if (event.key === "ArrowDown" && event.target === search && !event.isComposing) {
    event.preventDefault();
    document.querySelector("[data-rows] a.name")?.focus();
    return;
  }
  if (event.ctrlKey || event.metaKey || event.altKey || event.target.matches("input, select, textarea")) return;
  if (event.key === "/" && search) {
    event.preventDefault();
    search.select();
  } else if (event.key === "j" || event.key === "k") {
    moveBetweenRows(event.target, event.key === "j" ? 1 : -1);
  }
});
