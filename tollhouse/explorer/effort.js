// Bounds the work of drawing a form. References let a short schema have a long part read, and
// shown, thousands of times. So each reading is counted by its length, until the page is next idle.

import { write } from "./json.js";

const MAX_CHARACTERS = 2_000_000; // twice the longest manifest
const CHARACTERS_AS_SCHEMA = 20; // what it costs to come to one, however short
const VALUES = ["enum", "const", "default", "required", "type"]; // keywords that hold no schema
const lengths = new WeakMap();
let spent = 0;

/** Without the schemas inside it, which are counted if they are read. */
function ownLength([keyword, value]) {
  if (VALUES.includes(keyword)) return write(value).length;
  if (Array.isArray(value)) return value.length;
  if (!(value instanceof Map)) return write(value).length;
  return keyword === "properties" ? write([...value.keys()]).length : 1;
}

export function affords(schema) {
  if (!lengths.has(schema)) {
    lengths.set(schema, [...schema].reduce((sum, entry) => sum + 1 + ownLength(entry), 0));
  }
  if (!spent) queueMicrotask(() => (spent = 0));
  spent += CHARACTERS_AS_SCHEMA + lengths.get(schema);
  return spent <= MAX_CHARACTERS;
}
