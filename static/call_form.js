// Drives the form that calls a tool: its two modes, what is invalid, and a call from its start to its result.
import { parse, Slot } from "./call_fields.js";

const CHECK_AFTER_MS = 150;
const PROGRESS_MS = 200;
const byId = (id) => document.getElementById(id);
const pathText = (path) => path.map((part) => (typeof part === "number" ? `[${part}]` : `.${part}`)).join("").replace(/^\./, "");
const newId = () => Array.from(crypto.getRandomValues(new Uint8Array(12)), (byte) => byte.toString(16).padStart(2, "0")).join("");

function note(text, className = "flaw") {
  return Object.assign(document.createElement("span"), { className, textContent: text });
}

class CallForm {
  constructor(form) {
    this.form = form;
    this.fields = JSON.parse(form.dataset.fields);
    this.toType = JSON.parse(form.dataset.toType);
    this.json = form.elements.namedItem("arguments");
    this.send = byId("call-send");
    this.sendLabel = this.send.textContent;
    this.needsConfirming = Boolean(byId("call-confirm"));
    this.setMode("form");
    this.addSlotsToType();

    form.addEventListener("input", () => {
      this.showConfirmation(false);
      clearTimeout(this.checkTimer);
      this.checkTimer = setTimeout(() => this.check(), CHECK_AFTER_MS);
    });
    form.addEventListener("submit", (event) => {
      event.preventDefault();
      this.submit();
    });
    form.addEventListener("keydown", (event) => {
      if (event.key !== "Enter") return;
      if (event.ctrlKey || event.metaKey) this.send.click();
      // Enter in the name of a key must not call the tool.
      if (event.ctrlKey || event.metaKey || event.target.matches("input")) event.preventDefault();
    });
    byId("calling").addEventListener("click", (event) => {
      const { mode, answer, action } = event.target.closest("button")?.dataset ?? {};
      if (event.defaultPrevented) return;
      if (mode) this.setMode(mode);
      if (answer) this.showConfirmation(false);
      if (answer === "confirm") this.call();
      if (action) this.tell(action);
    });
    // An empty form is not scolded before it has been touched.
    if (form.elements.namedItem("span")) this.check();
  }

  text() {
    return this.root ? this.root.text() : this.json.value;
  }

  body(more = {}) {
    return new URLSearchParams({ ...Object.fromEntries(new FormData(this.form)), arguments: this.text(), ...more });
  }

  setMode(mode) {
    const text = this.text();
    let root;
    if (mode === "form") {
      try {
        const value = parse(text);
        if (value.type !== "object") throw new SyntaxError();
        root = new Slot(this.fields, this.fields[0], value, { name: "arguments", isRoot: true });
      } catch {
        return this.check();
      }
    }
    this.root = root;
    this.json.value = text;
    this.json.hidden = Boolean(root);
    byId("call-fields").hidden = !root;
    byId("call-fields").replaceChildren(root?.element ?? "");
    for (const each of this.form.querySelectorAll("[data-mode]")) each.ariaPressed = each.dataset.mode === mode;
    if (this.isChecked) this.check();
  }

  // The earlier call may have had a key that the schema lacks, and then there is no slot for it yet.
  addSlotsToType() {
    for (const path of this.root ? this.toType : []) {
      const [slot, rest] = this.root.find(path);
      if (rest.length !== 1 || !slot.editor?.add || String(rest[0]).includes("•••")) continue;
      const added = slot.editor.add(rest[0]);
      added.isSent = false;
      added.mark();
    }
  }

  stillToType() {
    const has = (value, path) => !path.length || (value !== null && typeof value === "object" && Object.hasOwn(value, path[0]) && has(value[path[0]], path.slice(1)));
    try {
      const value = JSON.parse(this.text());
      return this.toType.filter((path) => !has(value, path));
    } catch {
      return [];
    }
  }

  // The server judges, with the validator that the call itself meets. Gives what it found, unless that is out of date.
  async check() {
    const text = this.text();
    const found = await fetch("/api/call/check", { method: "POST", body: this.body() })
      .then((reply) => reply.json())
      .catch(() => ({}));
    if (text !== this.text()) return undefined;
    const toType = this.stillToType().map((path) => ({ path, message: "the earlier call had a value here: type it" }));
    const isToType = ({ path }) => toType.some((each) => pathText(each.path) === pathText(path));
    const flaws = [...toType, ...(found.flaws ?? []).filter((each) => !isToType(each))];
    for (const each of this.form.querySelectorAll(".flaw")) each.remove();
    for (const each of this.form.querySelectorAll("[aria-invalid]")) each.ariaInvalid = null;
    for (const { path, message } of flaws) {
      const [slot, rest] = this.root?.find(path) ?? [undefined, path];
      (slot && slot !== this.root ? slot.notes : byId("call-flaws")).append(note(rest.length ? `${pathText(rest)}: ${message}` : message));
      if (!rest.length && slot?.editor?.isBlank) slot.editor.element.ariaInvalid = true;
    }
    if (found.problem) byId("call-flaws").append(note(found.problem));
    this.isChecked = true;
    this.send.textContent = flaws.length ? "Send anyway" : this.sendLabel;
    return { flaws, problem: found.problem };
  }

  async submit() {
    if (this.isBusy) return;
    this.isBusy = true;
    const wasWarned = this.send.textContent !== this.sendLabel;
    const found = await this.check();
    this.isBusy = false;
    // Invalid arguments go only once the button has said so.
    if (!found || found.problem || (found.flaws.length && !wasWarned)) {
      this.form.querySelector(".flaw")?.scrollIntoView({ block: "nearest" });
    } else if (this.needsConfirming) {
      this.showConfirmation(true);
    } else {
      await this.call();
    }
  }

  showConfirmation(isShown) {
    const question = byId("call-confirm");
    if (!question || question.hidden !== isShown) return;
    question.hidden = !isShown;
    byId("call-actions").hidden = isShown;
    if (isShown) question.querySelector("[data-answer=back]").focus();
  }

  async call() {
    if (this.isBusy) return;
    this.isBusy = this.send.disabled = true;
    this.id = newId();
    byId("call-result").replaceChildren();
    byId("call-comparison").replaceChildren();
    this.showProgress({});
    byId("call-progress").hidden = false;
    byId("call-progress").scrollIntoView({ block: "nearest" });
    const watching = setInterval(() => this.askForProgress(), PROGRESS_MS);
    try {
      const reply = await fetch("/call", { method: "POST", body: this.body({ id: this.id, confirmed: "yes", can_ask: "yes" }) });
      const text = await reply.text();
      // This is our own page, in which everything from the server is already escaped.
      const page = new DOMParser().parseFromString(text, "text/html");
      const refusal = page.querySelector("#reply-body p")?.textContent ?? text;
      byId("call-result").replaceChildren(...(page.getElementById("call-result")?.childNodes ?? [note(refusal)]));
      byId("call-comparison").replaceChildren(...(page.getElementById("call-comparison")?.childNodes ?? []));
    } catch {
      byId("call-result").replaceChildren(note("Crux Local did not answer. The call may or may not have been made."));
    } finally {
      clearInterval(watching);
      this.id = undefined;
      byId("call-progress").hidden = true;
      this.isBusy = this.send.disabled = false;
      byId("calling").querySelector(".comparison h2, #call-result > *")?.scrollIntoView({ block: "nearest" });
      if (document.activeElement === document.body || document.activeElement.closest("[hidden]")) this.send.focus({ preventScroll: true });
    }
  }

  async askForProgress() {
    const { id } = this;
    const progress = await fetch(`/api/call/${id}/progress`).then((reply) => reply.status === 200 && reply.json()).catch(() => false);
    if (progress && id === this.id) this.showProgress(progress);
  }

  showProgress({ done = null, total, message, question }) {
    const [bar, status] = byId("call-progress").querySelectorAll("progress, [role=status]");
    if (total) Object.assign(bar, { max: total, value: done });
    else bar.removeAttribute("value");
    const count = done === null ? "Calling…" : total ? `${done} of ${total}` : `${done}`;
    status.textContent = question ? "Waiting for you" : [count, message].filter(Boolean).join(" · ");
    const approval = byId("call-approval");
    if (question && approval.hidden) {
      approval.querySelector("b").textContent = `Allow ${question.tool} on ${question.server} to run with these arguments?`;
      approval.querySelector("pre").textContent = question.arguments;
    }
    approval.hidden = !question;
  }

  tell(action) {
    if (this.id) fetch(`/api/call/${this.id}/${action}`, { method: "POST" }).catch(() => {});
  }
}

// On a tool's page the form can also arrive with a refresh, once its server is in the config.
const started = new WeakSet();
function start() {
  const form = byId("call-form");
  if (!form || started.has(form)) return;
  started.add(form);
  new CallForm(form);
}
start();
document.addEventListener("htmx:after:swap", start);
