// Keeps the page live, and adds copying and keys. Every page reads well without this.
"use strict";

const POLL_MS = 400;
const root = document.documentElement;
root.classList.add("has-script");

// Counts what the person has asked for, so that a slower refresh never undoes it.
let actions = 0;
for (const name of ["htmx:before:request", "htmx:finally:request", "input"]) {
  document.addEventListener(name, () => actions++);
}

// The chart must hold still while a range is being chosen on it.
let isDragging = false;

async function refresh() {
  const shown = document.getElementById("page").dataset.version;
  if (!shown || document.hidden) return;
  const before = actions;
  const reply = await fetch(location.href, { headers: { "Crux-Version": shown } });
  const text = await reply.text();
  const isPage = reply.headers.get("content-type")?.startsWith("text/html");
  root.classList.toggle("is-lost", !isPage && reply.status !== 204);
  if (isPage && before === actions && !isDragging) {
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

// Scrolls the waterfall alone, so that the verdict stays in view.
let revealedUrl;
function revealSelectedSpan() {
  const row = document.querySelector("#spans [aria-current]");
  if (!row || row.href === revealedUrl) return;
  revealedUrl = row.href;
  const list = row.closest("#spans");
  const rowBox = row.getBoundingClientRect();
  const listBox = list.getBoundingClientRect();
  if (rowBox.top >= listBox.top && rowBox.bottom <= Math.min(listBox.bottom, innerHeight)) return;
  // The list can end below the window. Its last rows then need room after them before they can be scrolled into view.
  const overhang = Math.min(listBox.top + parseFloat(getComputedStyle(list).maxHeight) - innerHeight, innerHeight / 2);
  root.style.setProperty("--room-to-scroll", `${Math.max(overhang, 0)}px`);
  list.scrollTop += rowBox.top - listBox.top - 3 * rowBox.height;
}
revealSelectedSpan();
document.addEventListener("htmx:after:swap", revealSelectedSpan);

// The result of a Rediscover is not stored, so it stays through refreshes until a newer discovery outdates it.
document.addEventListener("htmx:after:swap", () => {
  const reply = document.querySelector("#reply [data-at]");
  const latest = document.getElementById("last-attempt");
  if (reply && latest && Number(latest.dataset.at) > Number(reply.dataset.at)) reply.remove();
});

// The second half of a double click would land on whatever has taken the button's place, and take the focus too.
let wasOnce = false;
for (const name of ["mousedown", "click"]) {
  document.addEventListener(name, (event) => {
    if (event.detail <= 1) wasOnce = Boolean(event.target.closest("[data-once]"));
    else if (wasOnce) event.preventDefault();
  }, { capture: true });
}

document.addEventListener("click", async ({ target }) => {
  const button = target.closest("[data-copy]");
  if (!button) return;
  const source = button.dataset.copy;
  const text = source ? await (await fetch(source)).text() : button.previousElementSibling.textContent;
  try {
    await navigator.clipboard.writeText(text);
  } catch {
    // There is no clipboard on a plain-HTTP host other than localhost.
    return source ? location.assign(source) : getSelection().selectAllChildren(button.previousElementSibling);
  }
  button.dataset.copied = "";
  setTimeout(() => delete button.dataset.copied, 1500);
});

// A time or a fingerprint stands above its row's link, so that its tooltip shows.
document.addEventListener("click", ({ target }) => {
  if (target.closest("a, button, input, summary") || !getSelection().isCollapsed) return;
  target.closest(".rows tr")?.querySelector("a.name")?.click();
});

// Dragging over a list's chart, or a click on one bar, sets the time range of its filters.
document.addEventListener("pointerdown", (down) => {
  const chart = down.target.closest(".chart[data-start]");
  if (!chart || down.button !== 0) return;
  const bars = Number(chart.dataset.bars);
  const box = chart.getBoundingClientRect();
  const barAt = ({ clientX }) => Math.min(Math.max(Math.floor(((clientX - box.left) / box.width) * bars), 0), bars - 1);
  const edges = (event) => [Math.min(barAt(down), barAt(event)), Math.max(barAt(down), barAt(event)) + 1];
  const timeOf = (edge) => new Date(Date.parse(chart.dataset.start) + edge * chart.dataset.barSeconds * 1000);

  const chosen = chart.appendChild(document.createElementNS(chart.namespaceURI, "rect"));
  chosen.classList.add("chosen");
  chosen.setAttribute("height", "100%");
  const draw = (event) => {
    const [first, last] = edges(event);
    chosen.setAttribute("x", `${(100 * first) / bars}%`);
    chosen.setAttribute("width", `${(100 * (last - first)) / bars}%`);
  };
  const listening = new AbortController();
  const finish = (event) => {
    listening.abort();
    isDragging = false;
    chosen.remove();
    if (event.type === "pointercancel") return;
    const form = document.getElementById("filters");
    [form.since.value, form.until.value] = edges(event).map((edge) => timeOf(edge).toISOString().replace(".000", ""));
    form.requestSubmit();
  };
  isDragging = true;
  draw(down);
  document.addEventListener("pointermove", draw, { signal: listening.signal });
  for (const name of ["pointerup", "pointercancel"]) document.addEventListener(name, finish, { signal: listening.signal });
});

document.addEventListener("keydown", (event) => {
  if (event.key === "ArrowDown" && event.target.id === "search" && !event.isComposing) {
    event.preventDefault();
    document.querySelector("[data-rows] a.name")?.focus();
    return;
  }
  if (event.ctrlKey || event.metaKey || event.altKey || event.target.matches("input, select, textarea")) return;
  const step = { j: 1, k: -1 }[event.key];
  if (event.key === "/" && document.getElementById("search")) {
    event.preventDefault();
    document.getElementById("search").select();
  } else if (step) {
    const rows = [...document.querySelectorAll("#spans a, [data-rows] a.name")];
    const current = rows.includes(event.target) ? event.target : rows.find((row) => row.hasAttribute("aria-current"));
    const next = rows[rows.indexOf(current) + step];
    next?.focus();
    if (next?.closest("#spans")) next.click();
  }
});
