// JSON in which no number is rounded: an object is a Map, and a number is its own text.

const TOKENS = /"[^"\\]*(?:\\.[^"\\]*)*"?|\{\s*\}|\[\s*\]|[{}[\],:]|[^\s"{}[\],:]+/g;
const NUMBER = /^-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?$/;
const ESCAPES = /\\(?:u([0-9a-fA-F]{4})|.)/g;
const MAX_DEPTH = 300; // more than any manifest has
const MAX_INDENT = 20;

/** Written out as it is: a number, or what was typed for JSON and is not. */
export class Raw {
  constructor(text, problem = "") {
    this.text = text;
    this.problem = problem;
  }
}

export const isNumber = (text) => NUMBER.test(text);

/** JSON Schema's name for a value's type, with every number a "number". */
export function typeOf(value) {
  if (value === null) return "null";
  if (value instanceof Map) return "object";
  if (value instanceof Raw) return value.problem ? "broken" : "number";
  return Array.isArray(value) ? "array" : typeof value;
}

/** A text that is not JSON gives a Raw that says why. */
export function parse(text) {
  try {
    JSON.parse(text); // so that what follows can trust the syntax
    const tokens = text.match(TOKENS).values();
    const next = () => tokens.next().value;
    return valueFrom(next(), next, 0);
  } catch (error) {
    return new Raw(text, `This is not JSON: ${error.message}`);
  }
}

function valueFrom(token, next, depth) {
  if (depth > MAX_DEPTH) throw new Error("it is nested too deeply");
  if (isNumber(token)) return new Raw(token);
  if (token === "[") {
    const items = [];
    do items.push(valueFrom(next(), next, depth + 1));
    while (next() === ",");
    return items;
  }
  if (token[0] !== "{") return JSON.parse(token);
  const members = new Map();
  for (let more = token === "{"; more; more = next() === ",") {
    const name = JSON.parse(next());
    if (members.has(name)) throw new Error(`it has the key ${JSON.stringify(name)} twice`);
    next();
    members.set(name, valueFrom(next(), next, depth + 1));
  }
  return members;
}

export function write(value) {
  if (value instanceof Raw) return value.text;
  if (Array.isArray(value)) return `[${value.map(write).join(",")}]`;
  if (!(value instanceof Map)) return JSON.stringify(value);
  return `{${[...value].map(([name, each]) => `${write(name)}:${write(each)}`).join(",")}}`;
}

/** The path and the problem of each part that is not JSON. */
export function brokenParts(value, path = []) {
  if (typeOf(value) === "broken") return [{ path, message: value.problem }];
  if (!(value instanceof Map || Array.isArray(value))) return [];
  return [...value.entries()].flatMap(([step, each]) => brokenParts(each, [...path, step]));
}

/** Pairs of text and its kind: "key", "string", "literal" or "" for punctuation. */
export function indented(json) {
  const tokens = json.match(TOKENS) ?? [];
  let depth = 0;
  const newLine = () => "\n" + "  ".repeat(Math.max(0, Math.min(depth, MAX_INDENT)));
  return tokens.map((token, index) => {
    if (token === "{" || token === "[") depth++;
    if (token === "}" || token === "]") depth--;
    if (token === "{" || token === "[" || token === ",") return [token + newLine(), ""];
    if (token === "}" || token === "]") return [newLine() + token, ""];
    if (token === ":") return [": ", ""];
    if (token.startsWith('"')) return [token, tokens[index + 1] === ":" ? "key" : "string"];
    return [token, "literal"];
  });
}

export function pretty(value) {
  const json = write(value);
  return brokenParts(value).length ? json : indented(json).map(([text]) => text).join("");
}

/** With the letters that JSON may write as escapes written as themselves. */
export function unescaped(json) {
  return json.replace(ESCAPES, (escape, hex = "0") => {
    const code = parseInt(hex, 16);
    return code < 0xa0 ? escape : String.fromCharCode(code);
  });
}
