// The fields of the form that calls a tool. They are built from the fields that the server reads out of the schema.
//
// A Slot is the place for one value. It has a menu of the value's variants, one for each type of each alternative in
// the schema, and an editor for the variant that is chosen. `given` is always a value as `parse` gives it.
import { enclose, hasInvisible, isNumber, parse, quote, visible } from "./json_text.js";

const ANY_TYPE = ["string", "number", "boolean", "object", "array", "null"];
const EDITOR_TYPES = { integer: "number", boolean: "choice" };
const DEEPEST_UNION = 3;

export class Slot {
  // This is true while a required object is being opened, so that the objects inside it stay closed.
  static isOpening = false;

  constructor(fields, field, given, { name, required = false, isItem = false, isNameTyped = false, isRoot = false }) {
    this.fields = fields;
    this.field = field;
    this.canBeLeftOut = !isItem && !isRoot;
    // Whether it came with a value, or the person has since edited it or anything inside it.
    this.isTouched = Boolean(given);
    this.variants = isRoot ? rootVariants(fields, field) : [...listVariants(fields, field), RAW_JSON];
    this.build({ name, required, isNameTyped, isRoot });

    const variant = given ? this.bestVariant(given) : this.variants[0];
    const hasOnlyOneValue = variant.type === "choice" && variant.choices.length === 1;
    this.isSent = Boolean(given) || !this.canBeLeftOut || (required && hasOnlyOneValue);
    this.show(variant, given);
    if (this.isSent) this.editor.fill?.();
    this.showWhetherSent();
    // Going only one level deep ends a schema that contains itself.
    if (required && !given && isNested(variant) && !Slot.isOpening) {
      Slot.isOpening = true;
      this.open();
      Slot.isOpening = false;
    }
  }

  build({ name, required, isNameTyped, isRoot }) {
    const title = isNameTyped
      ? element("input", { value: name, placeholder: "key", ariaLabel: "Key", className: "name" })
      : element("code", { textContent: visible(name), className: "name" });
    this.name = () => (isNameTyped ? title.value : name);
    this.label = visible(name) || "value";

    const labels = this.variants.map(({ label }) => visible(label));
    if (this.canBeLeftOut) labels.push("not sent");
    this.menu = element("select", { className: "variant", ariaLabel: `Type of ${this.label}` }, ...labels.map(option));
    this.menu.addEventListener("input", () => this.chooseVariant());

    const requiredNote = required ? element("span", { className: "muted", textContent: "required" }) : null;
    this.head = element("div", { className: "head" }, title, requiredNote, this.menu);
    this.head.hidden = isRoot && this.variants.length === 1;
    this.help = element("p", { className: "help" });
    this.body = element("div", { className: "body" });
    this.body.addEventListener("input", ({ target }) => this.noteTyping(target));
    this.notes = element("div", { className: "notes" });
    const parts = [this.head, isRoot ? null : this.help, this.body, this.notes];
    this.element = element("div", { className: isRoot ? "slot root" : "slot" }, ...parts);
    this.element.addEventListener("input", () => (this.isTouched = true));
  }

  bestVariant(given) {
    const scores = this.variants.map((variant) => suitability(this.fields, variant, given));
    const best = Math.max(...scores);
    return best < 0 ? this.variants.at(-1) : this.variants[scores.indexOf(best)];
  }

  chooseVariant() {
    // The last entry of the menu, "not sent", has no variant.
    const variant = this.variants[this.menu.selectedIndex];
    this.isSent = Boolean(variant);
    if (!variant) this.show(this.variant);
    else if (variant !== this.variant || !this.editor) this.show(variant, this.valueToCarryOver(variant));
    if (this.isSent) this.editor.fill?.();
    this.showWhetherSent();
  }

  // Typing in a box sends its value, and emptying the box leaves it out again.
  noteTyping(target) {
    if (target !== this.editor.element) return;
    this.isSent = !this.editor.isBlank() || (!this.canBeLeftOut && this.variant.type !== "choice");
    this.showWhetherSent();
  }

  // What was typed survives a change of variant, where the new variant can hold it.
  valueToCarryOver(variant) {
    let value;
    try {
      value = parse(this.editor.text());
    } catch {
      return undefined;
    }
    if (variant.type === "object" && this.variant.type === "object") {
      // Another alternative keeps the properties that it shares, but not those that tell the alternatives apart.
      const shared = variant.properties.filter(({ field }) => !this.fields[field].choices).map(({ name }) => name);
      return { ...value, entries: value.entries.filter(([name]) => shared.includes(name)) };
    }
    if (this.editor.isBlank?.()) return undefined;
    return variant.type === "json" || suitability(this.fields, variant, value) >= 0 ? value : undefined;
  }

  // An object or an array gets its editor only once it is to be sent. Until then it has a button.
  show(variant, given) {
    this.variant = variant;
    if (isNested(variant) && !this.isSent) {
      this.editor = undefined;
      this.body.replaceChildren(button("Fill in", "add", () => this.open().focus()));
    } else {
      this.editor = makeEditor(this.fields, variant, given);
      this.body.replaceChildren(this.editor.element);
    }
    if (!isNested(variant)) this.editor.element.ariaLabel = this.label;
    this.body.classList.toggle("nested", isNested(variant) && this.isSent);
    const lines = [this.field, variant.field].flatMap(({ description, rules = [] }) => [description, rules.join(" · ")]);
    this.help.textContent = visible([...new Set(lines.filter(Boolean))].join("\n"));
  }

  open() {
    this.isSent = true;
    this.show(this.variant);
    this.showWhetherSent();
    return this;
  }

  showWhetherSent() {
    const isLeftOut = !this.isSent && this.canBeLeftOut;
    this.menu.selectedIndex = isLeftOut ? this.variants.length : this.variants.indexOf(this.variant);
    this.element.classList.toggle("unsent", !this.isSent);
    if (this.editor?.element.tagName === "TEXTAREA") {
      const whenSent = this.variant.type === "string" ? "empty text" : "";
      this.editor.element.placeholder = this.isSent ? whenSent : this.variant.label;
    }
  }

  text() {
    return this.editor.text();
  }

  focus() {
    this.element.querySelector("input, .body :is(textarea, select:not(.variant), button)")?.focus();
  }

  // Gives the slot at a path, or else the nearest one around it, with what is left of the path.
  find(path) {
    const children = this.isSent ? (this.editor.children?.() ?? []) : [];
    const [, child] = children.find(([key]) => key === path[0]) ?? [];
    return child ? child.find(path.slice(1)) : [this, path];
  }
}

// Variants

const RAW_JSON = { type: "json", label: "JSON", field: {} };

function isNested(variant) {
  return variant.type === "object" || variant.type === "array";
}

// A tool's arguments are always an object.
function rootVariants(fields, field) {
  const variants = listVariants(fields, field).filter(({ type }) => type === "object");
  return variants.length ? variants : [{ type: "object", label: "object", properties: [], field: {} }];
}

// An alternative inherits the properties of the schema around it, and its own take their place.
function listVariants(fields, field, inherited = [], depth = 0) {
  const own = field.properties ?? [];
  const properties = inherited.map((property) => own.find(({ name }) => name === property.name) ?? property);
  properties.push(...own.filter((property) => !properties.includes(property)));
  const label = field.label ?? "any";
  if (field.choices) {
    const isNamedByValue = depth > 0 && field.choices.length === 1;
    return [{ type: "choice", label: isNamedByValue ? field.choices[0] : label, choices: field.choices, field }];
  }
  if (field.alternatives && depth < DEEPEST_UNION) {
    const { items, positions, other_keys, is_closed } = field;
    return field.alternatives.flatMap((index) => {
      return listVariants(fields, { items, positions, other_keys, is_closed, ...fields[index] }, properties, depth + 1);
    });
  }
  const types = field.types ?? (properties.length ? ["object"] : ANY_TYPE);
  return types.map((type) => ({
    type: EDITOR_TYPES[type] ?? type,
    choices: type === "boolean" ? ["true", "false"] : undefined,
    label: types.length > 1 ? type : label,
    properties,
    field,
  }));
}

// Scores how well a variant suits a value. Below zero, its editor could not hold the value as it is.
function suitability(fields, variant, given) {
  if (variant.type === "choice") return isAmong(variant.choices, given) ? 1 : -1;
  if (variant.type !== given.type) return -1;
  if (given.type === "string") return hasInvisible(JSON.parse(given.text)) ? -1 : 0;
  if (given.type !== "object") return 0;
  if (given.entries.some(([name]) => /[\n\t]/.test(name) || hasInvisible(name))) return -1;

  // Every object variant can hold the value. A property with fixed choices is the best sign of which one is meant.
  const values = new Map(given.entries);
  let score = 1000;
  for (const { name, field, required } of variant.properties) {
    const { choices } = fields[field];
    if (!values.has(name)) score += required ? -1 : 0;
    else if (!choices) score += 1;
    else score += isAmong(choices, values.get(name)) ? 3 : -10;
  }
  return Math.max(score, 0);
}

function isAmong(choices, given) {
  return choices.some((choice) => isSame(choice, given));
}

// Two strings can be the same and still be escaped differently.
function isSame(choice, given) {
  if (choice === given.text) return true;
  return given.type === "string" && choice[0] === '"' && JSON.parse(choice) === JSON.parse(given.text);
}

// Editors
//
// An editor has an `element`, and gives its value as JSON with `text()`. One that can be emptied has `isBlank()`.
// One for an object or an array has `children()`, which gives pairs of a key and a slot.

function makeEditor(fields, variant, given) {
  switch (variant.type) {
    case "object":
      return objectEditor(fields, variant, given);
    case "array":
      return arrayEditor(fields, variant, given);
    case "choice":
      return choiceEditor(variant.choices, given);
    case "null":
      return { element: element("span"), text: () => "null" };
    case "string":
      return textEditor(given ? JSON.parse(given.text) : "", quote);
    case "number":
      // Text that is not a number is sent as a string, and the check then shows it as invalid.
      return textEditor(given?.text ?? "", (text) => (isNumber(text.trim()) ? text.trim() : quote(text)), "short");
    default:
      return textEditor(given?.text ?? "", (text) => text, "raw");
  }
}

function textEditor(value, toJson, className = "") {
  const box = element("textarea", { rows: 1, value, spellcheck: false, className });
  return { element: box, text: () => toJson(box.value), isBlank: () => box.value === "" };
}

// The first entry of the menu is blank.
function choiceEditor(choices, given) {
  const labels = choices.map((choice) => visible(choice[0] === '"' && choice !== '""' ? JSON.parse(choice) : choice));
  const select = element("select", {}, option(""), ...labels.map(option));
  select.selectedIndex = given ? choices.findIndex((choice) => isSame(choice, given)) + 1 : 0;
  return {
    element: select,
    text: () => choices[select.selectedIndex - 1],
    isBlank: () => select.selectedIndex === 0,
    fill: () => (select.selectedIndex = Math.max(select.selectedIndex, 1)),
  };
}

function objectEditor(fields, variant, given) {
  const undeclared = [...(given?.entries ?? [])];
  const declared = variant.properties.map(({ name, field, required }) => {
    const index = undeclared.findIndex(([key]) => key === name);
    const value = index < 0 ? undefined : undeclared.splice(index, 1)[0][1];
    return new Slot(fields, fields[field], value, { name, required });
  });

  const { other_keys: otherKeys, is_closed: isClosed } = variant.field;
  const others = growingList("Add a key", (_, name = "", value) => {
    return new Slot(fields, fields[otherKeys] ?? {}, value, { name, isItem: true, isNameTyped: true });
  });
  for (const [name, value] of undeclared) others.add(name, value);
  others.addButton.hidden = isClosed || (declared.length > 0 && otherKeys === undefined);
  const isEmpty = others.addButton.hidden && !declared.length && !undeclared.length;
  const note = isEmpty ? element("p", { className: "muted", textContent: "It has no keys." }) : null;

  // Keys stay in the order in which they came, and new ones go last.
  const order = new Map((given?.entries ?? []).map(([name], place) => [name, place]));
  const placeOf = (slot) => order.get(slot.name()) ?? order.size;
  const slots = () => [...declared, ...others.slots];

  function text() {
    const sent = slots().filter((slot) => slot.isSent);
    sent.sort((one, other) => placeOf(one) - placeOf(other));
    return enclose("{", sent.map((slot) => `${quote(slot.name())}: ${slot.text()}`), "}");
  }

  return {
    element: element("div", { className: "slots" }, note, ...declared.map((slot) => slot.element), others.element),
    text,
    children: () => slots().map((slot) => [slot.name(), slot]),
    add: others.add,
  };
}

function arrayEditor(fields, { field }, given) {
  const list = growingList("Add an item", (index, value) => {
    const itemField = fields[field.positions?.[index] ?? field.items] ?? {};
    return new Slot(fields, itemField, value, { name: "item", isItem: true });
  });
  // A tuple starts with an empty slot for each of its positions.
  const items = given?.items ?? field.positions?.map(() => undefined) ?? [];
  for (const item of items) list.add(item);
  const sent = () => list.slots.filter((slot) => slot.isSent);
  return {
    element: list.element,
    text: () => enclose("[", sent().map((slot) => slot.text()), "]"),
    children: () => sent().map((slot, index) => [index, slot]),
  };
}

// The keys of a map or the items of an array, which a person adds and removes.
function growingList(addLabel, makeSlot) {
  const slots = [];
  const addButton = button(addLabel, "add", () => add().focus());

  function add(...content) {
    const slot = makeSlot(slots.length, ...content);
    const removeButton = button("×", "remove", () => {
      slots.splice(slots.indexOf(slot), 1);
      slot.element.remove();
      addButton.focus();
    });
    removeButton.ariaLabel = "Remove";
    slot.head.append(removeButton);
    slots.push(slot);
    addButton.before(slot.element);
    return slot;
  }

  return { element: element("div", { className: "slots" }, addButton), slots, add, addButton };
}

// Elements

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter(Boolean));
  return made;
}

function option(label) {
  return element("option", { textContent: label });
}

// A click changes the arguments, so the form hears of it as it does of typing.
function button(label, className, action) {
  const made = element("button", { type: "button", textContent: label, className });
  made.addEventListener("click", () => {
    // The action may take the button out of the page.
    const allFields = made.closest("#call-fields");
    action();
    allFields.dispatchEvent(new Event("input", { bubbles: true }));
  });
  return made;
}
