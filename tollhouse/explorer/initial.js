// The value with which a new form, object or item begins.

import { write } from "./json.js";

const MAX_MEMBERS = 1000; // that are looked at, since a schema may require itself
const CHARACTERS_AS_MEMBER = 30; // of a default, which references can multiply
const MAX_DEPTH = 6;
const MAX_ITEMS = 10;

/** What an item is while it is blank. Were it left out, those after it would move up. */
export const blankItem = (shape) => (shape.type === "string" && !shape.options ? "" : null);

/** Undefined for what can be left out. */
export function initial(shape, required, room = { left: MAX_MEMBERS }, depth = 0) {
  const stated = shape.get("default") ?? undefined;
  if (stated !== undefined) {
    room.left -= write(stated).length / CHARACTERS_AS_MEMBER;
    return room.left > 0 ? stated : undefined;
  }
  if (!required) return undefined;
  return shape.nullable ? null : present(shape, room, depth);
}

/** Of something that is to be sent. Undefined where it is for the user to type. */
export function present(shape, room = { left: MAX_MEMBERS }, depth = 0) {
  if (shape.options) return shape.options.length === 1 ? shape.options[0] : undefined;
  if (depth > MAX_DEPTH || room.left-- <= 0) return undefined;
  if (shape.branches.length) return present(shape.branches[0], room, depth + 1);
  if (shape.type === "array") {
    const item = (each) => initial(each, true, room, depth + 1) ?? blankItem(each);
    const length = Math.min(shape.count("minItems") || 0, MAX_ITEMS);
    return Array.from({ length }, (_, index) => item(shape.item(index)));
  }
  if (shape.type !== "object") return undefined;
  const [members, required] = [new Map(), shape.required];
  for (const name of shape.names) {
    if (room.left-- <= 0) break;
    const value = initial(shape.member(name), required.has(name), room, depth + 1);
    if (value !== undefined) members.set(name, value);
  }
  return members;
}
