// Drives the form that calls a tool: its two modes, what is invalid, and a call from its start to its result.
import { element, Slot } from "./call_fields.js";
import { parse } from "./json_text.js";

const CHECK_AFTER_MS = 150;
const PROGRESS_MS = 200;

class CallForm {
  constructor(form) {
    this.form = form;
    this.fields = JSON.parse(form.dataset.fields);
    // The paths of values that the earlier call had, and that were not kept.
    this.toType = JSON.parse(form.dataset.toType);
    // In JSON mode the arguments are in this box. In form mode they are in `this.root`, which is a Slot.
    this.jsonBox = form.elements.namedItem("arguments");
    this.sendButton = byId("call-send");
    this.sendLabel = this.sendButton.textContent;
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
    form.addEventListener("keydown", (event) => this.handleKey(event));
    byId("calling").addEventListener("click", (event) => this.handleClick(event));
    // A form that repeats a call shows every error at once. Any other leaves untouched fields alone until it is sent.
    this.showsEveryError = Boolean(form.elements.namedItem("span"));
    if (this.showsEveryError) this.check();
  }

  handleKey(event) {
    if (event.key !== "Enter") return;
    if (event.ctrlKey || event.metaKey) {
      event.preventDefault();
      this.sendButton.click();
    } else if (event.target.matches("input")) {
      // Enter in the name of a key must not call the tool.
      event.preventDefault();
    }
  }

  handleClick(event) {
    if (event.defaultPrevented) return;
    const { mode, answer, action } = event.target.closest("button")?.dataset ?? {};
    if (mode) this.setMode(mode);
    if (answer) this.showConfirmation(false);
    if (answer === "confirm") this.call();
    if (action) this.sendAction(action);
  }

  text() {
    return this.root ? this.root.text() : this.jsonBox.value;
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
        // Text that is not an object stays in the JSON box, where the check says what is wrong with it.
        this.check();
        return;
      }
    }
    this.root = root;
    this.jsonBox.value = text;
    this.jsonBox.hidden = Boolean(root);
    byId("call-fields").hidden = !root;
    byId("call-fields").replaceChildren(root?.element ?? "");
    for (const tab of this.form.querySelectorAll("[data-mode]")) tab.ariaPressed = tab.dataset.mode === mode;
    if (this.isChecked) this.check();
  }

  // The earlier call may have had a key that the schema lacks, and then there is no slot for it yet.
  addSlotsToType() {
    if (!this.root) return;
    for (const path of this.toType) {
      const [slot, rest] = this.root.find(path);
      // A key that was itself masked cannot be offered.
      if (rest.length !== 1 || !slot.editor?.add || String(rest[0]).includes("•••")) continue;
      const added = slot.editor.add(rest[0]);
      added.isSent = false;
      added.showWhetherSent();
    }
  }

  stillToType() {
    try {
      const value = JSON.parse(this.text());
      return this.toType.filter((path) => !hasValueAt(value, path));
    } catch {
      return [];
    }
  }

  // The server checks the arguments, with the validator that the call itself meets.
  // This gives what the server found, or nothing if the arguments have been edited meanwhile.
  async check() {
    const text = this.text();
    const result = await fetch("/api/call/check", { method: "POST", body: this.body() })
      .then((reply) => reply.json())
      .catch(() => ({}));
    if (text !== this.text()) return undefined;
    const message = "the earlier call had a value here: type it";
    const toType = this.stillToType().map((path) => ({ path, message }));
    const isToType = ({ path }) => toType.some((missing) => formatPath(missing.path) === formatPath(path));
    const errors = [...toType, ...(result.argument_errors ?? []).filter((error) => !isToType(error))];
    const shown = errors.filter((error) => this.shouldShow(error));
    this.showErrors(shown, result.problem);
    this.isChecked = true;
    const hasSeenEveryError = errors.length > 0 && shown.length === errors.length;
    this.sendButton.textContent = hasSeenEveryError ? "Send anyway" : this.sendLabel;
    return { errors, problem: result.problem };
  }

  shouldShow({ path }) {
    if (this.showsEveryError || !this.root) return true;
    const [slot] = this.root.find(path);
    return slot.isTouched;
  }

  // Each error goes under the slot that it is about, or else under the whole form.
  showErrors(errors, problem) {
    for (const note of this.form.querySelectorAll(".argument-error")) note.remove();
    for (const input of this.form.querySelectorAll("[aria-invalid]")) input.ariaInvalid = null;
    for (const { path, message } of errors) {
      const [slot, rest] = this.root?.find(path) ?? [undefined, path];
      const notes = slot && slot !== this.root ? slot.notes : byId("call-errors");
      notes.append(errorNote(rest.length ? `${formatPath(rest)}: ${message}` : message));
      if (!rest.length && slot?.editor?.isBlank) slot.editor.element.ariaInvalid = true;
    }
    if (problem) byId("call-errors").append(errorNote(problem));
  }

  async submit() {
    if (this.isBusy) return;
    this.isBusy = true;
    this.showsEveryError = true;
    const wasWarned = this.sendButton.textContent !== this.sendLabel;
    const result = await this.check();
    this.isBusy = false;
    // Invalid arguments go only once the button has said so.
    if (!result || result.problem || (result.errors.length && !wasWarned)) {
      this.form.querySelector(".argument-error")?.scrollIntoView({ block: "nearest" });
    } else if (this.needsConfirming) {
      this.showConfirmation(true);
    } else {
      await this.call();
    }
  }

  showConfirmation(isShown) {
    const question = byId("call-confirm");
    if (!question || question.hidden === !isShown) return;
    question.hidden = !isShown;
    byId("call-actions").hidden = isShown;
    if (isShown) question.querySelector("[data-answer=back]").focus();
  }

  async call() {
    if (this.isBusy) return;
    this.id = newCallId();
    this.setCalling(true);
    byId("call-result").replaceChildren();
    byId("call-comparison").replaceChildren();
    this.showProgress({});
    byId("call-progress").scrollIntoView({ block: "nearest" });
    const progressTimer = setInterval(() => this.askForProgress(), PROGRESS_MS);
    try {
      const body = this.body({ id: this.id, confirmed: "yes", can_ask: "yes" });
      const reply = await fetch("/call", { method: "POST", body });
      this.showResult(await reply.text());
    } catch {
      const note = errorNote("Crux Local did not answer. The call may or may not have been made.");
      byId("call-result").replaceChildren(note);
    } finally {
      clearInterval(progressTimer);
      this.id = undefined;
      this.setCalling(false);
      byId("calling").querySelector(".comparison h2, #call-result > *")?.scrollIntoView({ block: "nearest" });
      const isFocusLost = document.activeElement === document.body || document.activeElement.closest("[hidden]");
      if (isFocusLost) this.sendButton.focus({ preventScroll: true });
    }
  }

  setCalling(isCalling) {
    this.isBusy = isCalling;
    this.sendButton.disabled = isCalling;
    byId("call-progress").hidden = !isCalling;
  }

  // The reply is our own page, in which everything from the MCP server is already escaped. It may be an error page.
  showResult(html) {
    const page = new DOMParser().parseFromString(html, "text/html");
    const refusal = page.querySelector("#reply-body p")?.textContent ?? html;
    byId("call-result").replaceChildren(...(page.getElementById("call-result")?.childNodes ?? [errorNote(refusal)]));
    byId("call-comparison").replaceChildren(...(page.getElementById("call-comparison")?.childNodes ?? []));
  }

  async askForProgress() {
    const { id } = this;
    const progress = await fetch(`/api/call/${id}/progress`)
      .then((reply) => (reply.status === 200 ? reply.json() : null))
      .catch(() => null);
    if (progress && id === this.id) this.showProgress(progress);
  }

  showProgress({ done = null, total, message, question }) {
    const [bar, status] = byId("call-progress").querySelectorAll("progress, [role=status]");
    if (total) Object.assign(bar, { max: total, value: done });
    else bar.removeAttribute("value");
    let count = "Calling…";
    if (done !== null) count = total ? `${done} of ${total}` : `${done}`;
    status.textContent = question ? "Waiting for you" : [count, message].filter(Boolean).join(" · ");
    const approval = byId("call-approval");
    if (question && approval.hidden) {
      const { tool, server } = question;
      approval.querySelector("b").textContent = `Allow ${tool} on ${server} to run with these arguments?`;
      approval.querySelector("pre").textContent = question.arguments;
    }
    approval.hidden = !question;
  }

  // The action is to cancel, approve or deny the call that is under way.
  sendAction(action) {
    if (this.id) fetch(`/api/call/${this.id}/${action}`, { method: "POST" }).catch(() => {});
  }
}

function byId(id) {
  return document.getElementById(id);
}

function errorNote(text) {
  return element("span", { className: "argument-error", textContent: text });
}

function formatPath(path) {
  const parts = path.map((part) => (typeof part === "number" ? `[${part}]` : `.${part}`));
  return parts.join("").replace(/^\./, "");
}

function hasValueAt(value, path) {
  if (!path.length) return true;
  const [key, ...rest] = path;
  return value !== null && typeof value === "object" && Object.hasOwn(value, key) && hasValueAt(value[key], rest);
}

function newCallId() {
  const bytes = crypto.getRandomValues(new Uint8Array(12));
  return Array.from(bytes, (byte) => byte.toString(16).padStart(2, "0")).join("");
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
