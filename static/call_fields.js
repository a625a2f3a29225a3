// The fields of the form that calls a tool. They hold JSON as text, so that no number is rounded on its way through.

// A parsed value is { type, text } with its JSON, and also `entries` for an object or `items` for an array.
export function parse(text) {
  JSON.parse(text);
  const tokens = [...text.matchAll(/"[^"\\]*(?:\\.[^"\\]*)*"|[{}[\]]|[^\s{}[\]:,"]+/g)];
  let next = 0;
  function value() {
    const { 0: token, index } = tokens[next++];
    if (token !== "{" && token !== "[") {
      return { type: { '"': "string", t: "boolean", f: "boolean", n: "null" }[token[0]] ?? "number", text: token };
    }
    const members = [];
    while (!"}]".includes(tokens[next][0])) members.push(token === "{" ? [JSON.parse(value().text), value()] : value());
    const whole = text.slice(index, tokens[next++].index + 1);
    return token === "{" ? { type: "object", text: whole, entries: members } : { type: "array", text: whole, items: members };
  }
  return value();
}

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter(Boolean));
  return made;
}

function button(label, action, className = "") {
  const made = element("button", { type: "button", textContent: label, className });
  made.addEventListener("click", () => {
    const holder = made.closest("#call-fields");
    action();
    holder.dispatchEvent(new Event("input", { bubbles: true }));
  });
  return made;
}

const indented = (open, lines, close) => (lines.length ? `${open}\n  ${lines.join(",\n").replaceAll("\n", "\n  ")}\n${close}` : open + close);
const isNumber = (text) => /^-?(0|[1-9]\d*)(\.\d+)?([eE][+-]?\d+)?$/.test(text);
// A box of text would change or hide these, so a string that has one is edited as JSON.
const INVISIBLE = /(?![\n\t])[\p{Cc}\p{Cf}\p{Cs}\p{Zl}\p{Zp}]/gu;
const escapeUnits = (character) => character.split("").map((unit) => `\\u${unit.charCodeAt(0).toString(16).padStart(4, "0")}`).join("");
const toJson = (text) => JSON.stringify(text).replace(INVISIBLE, escapeUnits);
const visible = (text) => text.replace(INVISIBLE, escapeUnits);
const ANY_TYPE = ["string", "number", "boolean", "object", "array", "null"];
const UNION_DEPTH = 3;

// An editor has an `element`, the JSON `text()` of its value, and `children()` as pairs of a key and a slot.
// One that can be emptied has `isBlank()`.

function textEditor(start, write, className = "") {
  const box = element("textarea", { rows: 1, value: start, spellcheck: false, className });
  return { element: box, text: () => write(box.value), isBlank: () => box.value === "" };
}

function choiceEditor(choices, given) {
  const label = (choice) => visible(choice[0] === '"' && choice !== '""' ? JSON.parse(choice) : choice);
  const select = element("select", {}, element("option"), ...choices.map((each) => element("option", { textContent: label(each) })));
  select.selectedIndex = given ? choices.findIndex((each) => isSame(each, given)) + 1 : 0;
  const fill = () => (select.selectedIndex ||= 1);
  return { element: select, text: () => choices[select.selectedIndex - 1], isBlank: () => select.selectedIndex === 0, fill };
}

function isSame(choice, given) {
  return choice === given.text || (given.type === "string" && choice[0] === '"' && JSON.parse(choice) === JSON.parse(given.text));
}

// The keys of a map and the items of an array, which a person adds and removes.
function growingList(label, makeSlot) {
  const slots = [];
  const adder = button(label, () => add().focus(), "add");
  const list = element("div", { className: "slots" }, adder);
  function add(...start) {
    const slot = makeSlot(slots.length, ...start);
    const remover = button("×", () => {
      slots.splice(slots.indexOf(slot), 1);
      slot.element.remove();
      adder.focus();
    }, "remove");
    remover.ariaLabel = "Remove";
    slot.head.append(remover);
    slots.push(slot);
    adder.before(slot.element);
    return slot;
  }
  return { element: list, slots, add, adder };
}

function objectEditor(fields, kind, given) {
  const entries = [...(given?.entries ?? [])];
  const take = (name) => {
    const index = entries.findIndex(([key]) => key === name);
    return index < 0 ? undefined : entries.splice(index, 1)[0][1];
  };
  const declared = kind.properties.map(({ name, field, required }) => new Slot(fields, fields[field], take(name), { name, required }));
  const others = growingList("Add a key", (_, name = "", value) => {
    return new Slot(fields, fields[kind.field.other_keys] ?? {}, value, { name, isItem: true, isNameTyped: true });
  });
  for (const [name, value] of entries) others.add(name, value);
  others.adder.hidden = kind.field.is_closed || (declared.length > 0 && kind.field.other_keys === undefined);
  const isEmpty = others.adder.hidden && !declared.length && !entries.length;
  const children = () => [...declared, ...others.slots].map((slot) => [slot.name(), slot]);
  // Keys stay in the order in which they came.
  const order = new Map((given?.entries ?? []).map(([name], place) => [name, place]));
  const place = ([name]) => order.get(name) ?? order.size;
  const lines = () => children().filter(([, slot]) => slot.isSent).sort((a, b) => place(a) - place(b)).map(([name, slot]) => `${toJson(name)}: ${slot.text()}`);
  const note = isEmpty && element("p", { className: "muted", textContent: "It has no keys." });
  return {
    element: element("div", { className: "slots" }, note, ...declared.map((slot) => slot.element), others.element),
    text: () => indented("{", lines(), "}"),
    children,
    add: others.add,
  };
}

function arrayEditor(fields, { field }, given) {
  const list = growingList("Add an item", (index, value) => {
    return new Slot(fields, fields[field.positions?.[index] ?? field.items] ?? {}, value, { name: "item", isItem: true });
  });
  for (const item of given?.items ?? field.positions?.map(() => undefined) ?? []) list.add(item);
  const sent = () => list.slots.filter((slot) => slot.isSent);
  return {
    element: list.element,
    text: () => indented("[", sent().map((slot) => slot.text()), "]"),
    children: () => sent().map((slot, index) => [index, slot]),
  };
}

function editorFor(fields, kind, given) {
  switch (kind.type) {
    case "object": return objectEditor(fields, kind, given);
    case "array": return arrayEditor(fields, kind, given);
    case "choice": return choiceEditor(kind.choices, given);
    case "null": return { element: element("span"), text: () => "null" };
    case "string": return textEditor(given ? JSON.parse(given.text) : "", toJson);
    // What is no number goes as the text that was typed, and is shown as invalid.
    case "number": return textEditor(given?.text ?? "", (text) => (isNumber(text.trim()) ? text.trim() : toJson(text)), "short");
    default: return textEditor(given?.text ?? "", (text) => text, "raw");
  }
}

// The forms that a value can take: one for each type of each alternative.
function kindsOf(fields, field, inherited = [], depth = 0) {
  const own = field.properties ?? [];
  const properties = [...inherited.map((each) => own.find(({ name }) => name === each.name) ?? each)];
  properties.push(...own.filter((each) => !properties.includes(each)));
  if (field.alternatives && !field.choices && depth < UNION_DEPTH) {
    const outer = { items: field.items, positions: field.positions, other_keys: field.other_keys, is_closed: field.is_closed };
    return field.alternatives.flatMap((each) => kindsOf(fields, { ...outer, ...fields[each] }, properties, depth + 1));
  }
  const label = field.label ?? "any";
  if (field.choices) return [{ type: "choice", label: depth && field.choices.length === 1 ? field.choices[0] : label, choices: field.choices, field }];
  const types = field.types ?? (properties.length ? ["object"] : ANY_TYPE);
  return types.map((type) => ({
    type: { integer: "number", boolean: "choice" }[type] ?? type,
    choices: ["true", "false"],
    label: types.length > 1 ? type : label,
    properties,
    field,
  }));
}

// How well a kind suits a value. Below zero, its editor could not hold the value as it is.
function suitability(fields, kind, given) {
  if (kind.type === "choice") return kind.choices.some((each) => isSame(each, given)) ? 1 : -1;
  if (kind.type !== given.type) return -1;
  if (given.type === "string") return JSON.parse(given.text).match(INVISIBLE) ? -1 : 0;
  if (given.type !== "object") return 0;
  if (given.entries.some(([name]) => /[\n\t]/.test(name) || name.match(INVISIBLE))) return -1;
  const values = new Map(given.entries);
  const points = kind.properties.map(({ name, field, required }) => {
    const { choices } = fields[field];
    if (!values.has(name)) return required ? -1 : 0;
    return !choices ? 1 : choices.some((each) => isSame(each, values.get(name))) ? 3 : -10;
  });
  return Math.max(1000 + points.reduce((sum, each) => sum + each, 0), 0);
}

// A place for one value, with a menu of the forms that it can take. One of them is not to be sent at all.
export class Slot {
  constructor(fields, field, given, { name, required = false, isItem = false, isNameTyped = false, isRoot = false }) {
    this.fields = fields;
    this.canBeLeftOut = !isItem && !isRoot;
    const kinds = kindsOf(fields, field).filter(({ type }) => !isRoot || type === "object");
    if (isRoot && !kinds.length) kinds.push({ type: "object", label: "object", properties: [], field: {} });
    this.kinds = isRoot ? kinds : [...kinds, { type: "json", label: "JSON", field: {} }];

    const title = isNameTyped
      ? element("input", { value: name, placeholder: "key", ariaLabel: "Key", className: "name" })
      : element("code", { textContent: visible(name), className: "name" });
    this.name = () => (isNameTyped ? title.value : name);
    this.label = visible(name) || "value";
    this.menu = element("select", { className: "kind", ariaLabel: `Type of ${this.label}` });
    this.menu.append(...this.kinds.map(({ label }) => element("option", { textContent: visible(label) })));
    if (this.canBeLeftOut) this.menu.append(element("option", { textContent: "not sent" }));
    this.head = element("div", { className: "head" }, title, required && element("span", { className: "muted", textContent: "required" }), this.menu);
    this.head.hidden = isRoot && this.kinds.length === 1;
    this.body = element("div", { className: "body" });
    this.help = element("p", { className: "help" });
    this.notes = element("div", { className: "notes" });
    this.element = element("div", { className: isRoot ? "slot root" : "slot" }, this.head, !isRoot && this.help, this.body, this.notes);
    this.field = field;

    this.menu.addEventListener("input", () => {
      this.isSent = this.menu.selectedIndex < this.kinds.length;
      const kind = this.kinds[this.menu.selectedIndex];
      if (kind !== this.kind || !this.editor) this.show(kind ?? this.kind, kind && this.carriedOver(kind));
      if (this.isSent) this.editor.fill?.();
      this.mark();
    });
    // Typing in a box sends its value, and emptying the box leaves it out again.
    this.body.addEventListener("input", ({ target }) => {
      if (target !== this.editor.element) return;
      this.isSent = !this.editor.isBlank() || (!this.canBeLeftOut && this.kind.type !== "choice");
      this.mark();
    });

    const scores = given ? this.kinds.map((kind) => suitability(fields, kind, given)) : [0];
    const best = Math.max(...scores);
    const kind = best < 0 ? this.kinds.at(-1) : this.kinds[scores.indexOf(best)];
    const isFixed = kind.type === "choice" && kind.choices.length === 1;
    this.isSent = Boolean(given) || !this.canBeLeftOut || (required && isFixed);
    this.show(kind, given);
    if (this.isSent) this.editor.fill?.();
    this.mark();
    if (required && !given && !Slot.isOpening && ["object", "array"].includes(kind.type)) this.openOneLevel();
  }

  // A required object is opened for the person. Going only one level deep ends a schema that contains itself.
  openOneLevel() {
    Slot.isOpening = true;
    this.isSent = true;
    this.show(this.kind);
    this.mark();
    Slot.isOpening = false;
  }

  // What was typed survives a change of kind where the new one can hold it. Another alternative starts afresh.
  carriedOver(kind) {
    try {
      const value = parse(this.editor.text());
      const isAnotherAlternative = kind.type === "object" && this.kind.type === "object";
      if (isAnotherAlternative) {
        const isShared = ([name]) => kind.properties.some((each) => each.name === name && !this.fields[each.field].choices);
        return { ...value, entries: value.entries.filter(isShared) };
      }
      return !this.editor.isBlank?.() && (kind.type === "json" || suitability(this.fields, kind, value) >= 0) ? value : undefined;
    } catch {
      return undefined;
    }
  }

  show(kind, given) {
    this.kind = kind;
    const isNested = kind.type === "object" || kind.type === "array";
    this.editor = isNested && !this.isSent ? undefined : editorFor(this.fields, kind, given);
    if (this.editor && !isNested) this.editor.element.ariaLabel = this.label;
    const opener = button("Fill in", () => {
      this.isSent = true;
      this.show(kind);
      this.mark();
      this.focus();
    }, "add");
    this.body.replaceChildren(this.editor?.element ?? opener);
    this.body.classList.toggle("nested", isNested && this.isSent);
    const said = [this.field, kind.field].flatMap(({ description, rules = [] }) => [description, rules.join(" · ")]);
    this.help.textContent = visible([...new Set(said.filter(Boolean))].join("\n"));
  }

  mark() {
    this.menu.selectedIndex = this.isSent || !this.canBeLeftOut ? this.kinds.indexOf(this.kind) : this.kinds.length;
    this.element.classList.toggle("unsent", !this.isSent);
    if (this.editor?.element.tagName === "TEXTAREA") {
      this.editor.element.placeholder = this.isSent ? (this.kind.type === "string" ? "empty text" : "") : this.kind.label;
    }
  }

  text() {
    return this.editor.text();
  }

  focus() {
    this.element.querySelector("input, .body :is(textarea, select:not(.kind), button)")?.focus();
  }

  // The slot at a path, or the nearest one around it, with what is left of the path.
  find(path) {
    const child = path.length && this.isSent && this.editor.children?.().find(([key]) => key === path[0]);
    return child ? child[1].find(path.slice(1)) : [this, path];
  }
}
