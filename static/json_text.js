// Reads and writes JSON as text, so that no number is rounded on its way through the call form.

const TOKEN = /"[^"\\]*(?:\\.[^"\\]*)*"|[{}[\]]|[^\s{}[\]:,"]+/g;
const TYPE_BY_FIRST_CHARACTER = { '"': "string", t: "boolean", f: "boolean", n: "null" };
// A text box would change or hide these characters.
const INVISIBLE = /(?![\n\t])[\p{Cc}\p{Cf}\p{Cs}\p{Zl}\p{Zp}]/gu;

// Gives { type, text }, where `text` is the value's own JSON. An object also has `entries`, and an array `items`.
export function parse(text) {
  // This throws for text that is not JSON, so the code below need not check anything.
  JSON.parse(text);
  const tokens = [...text.matchAll(TOKEN)];
  let position = 0;

  function readValue() {
    const opening = tokens[position++];
    const token = opening[0];
    if (token !== "{" && token !== "[") return { type: TYPE_BY_FIRST_CHARACTER[token[0]] ?? "number", text: token };
    const members = [];
    while (!"}]".includes(tokens[position][0])) {
      members.push(token === "{" ? [JSON.parse(readValue().text), readValue()] : readValue());
    }
    const closing = tokens[position++];
    const whole = text.slice(opening.index, closing.index + 1);
    if (token === "{") return { type: "object", text: whole, entries: members };
    return { type: "array", text: whole, items: members };
  }

  return readValue();
}

// Joins the members of an object or an array, each on a line of its own.
export function enclose(open, members, close) {
  if (!members.length) return open + close;
  return `${open}\n  ${members.join(",\n").replaceAll("\n", "\n  ")}\n${close}`;
}

export function quote(text) {
  return visible(JSON.stringify(text));
}

export function isNumber(text) {
  return /^-?(0|[1-9]\d*)(\.\d+)?([eE][+-]?\d+)?$/.test(text);
}

export function hasInvisible(text) {
  return text.search(INVISIBLE) >= 0;
}

// Writes each invisible character as JSON's escape for it.
export function visible(text) {
  const escape = (unit) => `\\u${unit.charCodeAt(0).toString(16).padStart(4, "0")}`;
  return text.replace(INVISIBLE, (character) => character.split("").map(escape).join(""));
}
