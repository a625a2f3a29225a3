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

async function refresh() {
  const shown = document.getElementById("page").dataset.version;
  if (!shown || document.hidden) return;
  const before = actions;
  const reply = await fetch(location.href, { headers: { "Crux-Version": shown } });
  const text = await reply.text();
  const isPage = reply.headers.get("content-type")?.startsWith("text/html");
  root.classList.toggle("is-lost", !isPage && reply.status !== 204);
  if (isPage && before === actions) {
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
let revealed;
function revealSelectedSpan() {
  const row = document.querySelector("#spans [aria-current]");
  if (!row || row.href === revealed) return;
  revealed = row.href;
  const list = row.closest("#spans");
  const [inner, outer] = [row.getBoundingClientRect(), list.getBoundingClientRect()];
  if (inner.top < outer.top || inner.bottom > Math.min(outer.bottom, innerHeight)) {
    list.scrollTop += inner.top - outer.top - 3 * inner.height;
  }
}
revealSelectedSpan();
document.addEventListener("htmx:after:swap", revealSelectedSpan);

// The result of a Rediscover is not stored, so it stays through refreshes until a newer discovery outdates it.
document.addEventListener("htmx:after:swap", () => {
  const reply = document.querySelector("#reply [data-at]");
  const latest = document.getElementById("last-attempt");
  if (reply && latest && Number(latest.dataset.at) > Number(reply.dataset.at)) reply.remove();
});

// The second half of a double click would land on whatever has taken the button's place.
document.addEventListener("click", (event) => {
  if (event.detail > 1 && event.target.closest("[data-once]")) event.preventDefault();
}, { capture: true });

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

document.addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || event.target.matches("input, select")) return;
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
