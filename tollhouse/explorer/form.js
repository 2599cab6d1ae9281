// A form from a schema and a value. Whatever the value, the form gives it back unchanged until it
// is edited: a part that does not suit its control is shown as JSON.
//
// A field is { node, read(), errors, child(step) }, and `read` gives undefined to leave it out.
// Its slot is { name, shape, required, isItem, inUnion, takesFiles, remove }.

import * as controls from "./controls.js";
import { blankItem, initial, present } from "./initial.js";
import { typeOf } from "./json.js";
import { limits } from "./limits.js";
import { Shape } from "./schema.js";
import { el, fill, linkButton } from "./shared/dom.js";

const MAX_MEMBERS = 200; // a wider object or a longer list is typed as JSON
const MAX_FIELDS = 2000; // and so is each one that comes after this many fields
const OPTIONS_AS_FIELD = 3; // in a drop-down
const MAX_NAME = 200; // characters that are shown, since each item of a list repeats them
let serial = 0;

const newRoom = () => ({ left: MAX_FIELDS });
const isAbsent = (value) => value === undefined || value === null;

/** What a field gives once it has been emptied. */
function emptied({ shape, required, isItem }) {
  if (isItem) return blankItem(shape);
  return required && shape.nullable ? null : undefined;
}

/** Inside a union, whose box has the name and the kind, only a screen reader gets the name again. */
function caption({ name, shape, required, isItem, inUnion }, kind) {
  const notes = [...(inUnion ? [] : [kind, required && !isItem && "required"]), ...limits(shape)];
  const hint = el("span.hint", {}, notes.filter(Boolean).join(", "));
  return [el(inUnion ? "bdi.unseen" : "bdi", {}, name), " ", hint];
}

function notes(slot) {
  const id = `field-${serial++}`;
  const help = el("p.hint", { id: `${id}-help` }, slot.shape.text("description"));
  return { id, help, errors: el("p.error", { id: `${id}-errors` }) };
}

/** It tells the form, as typing does. */
function button(label, name, action) {
  const node = linkButton(label, () => {
    node.dispatchEvent(new Event("change", { bubbles: true }));
    action();
  });
  node.setAttribute("aria-label", `${label} ${name}`);
  return node;
}

const focusIn = (node) => node.querySelector("input, select, textarea, button")?.focus();

function controlFor({ shape, takesFiles }, value) {
  const { options, type } = shape;
  const suits = isAbsent(value) || shape.suits(value);
  if (takesFiles && (isAbsent(value) || value === "" || controls.isFile(value))) {
    return controls.fileControl(value);
  }
  if (options && suits) {
    const listed = value === null && !options.includes(null) ? [...options, null] : options;
    return controls.choiceControl(listed, value);
  }
  if (type === "string" && (suits || typeof value === "string")) {
    const isShort = shape.text("format") || shape.count("maxLength") <= 200;
    return controls.textControl(value, isShort && !/[\r\n]/.test(value));
  }
  if (suits && (type === "integer" || type === "number")) return controls.numberControl(value);
  return controls.jsonControl(value);
}

function plainField(slot, value) {
  const { node, input, read: typed } = controlFor(slot, value);
  const { id, help, errors } = notes(slot);
  const read = () => (typed() === undefined && value !== typed() ? emptied(slot) : typed());
  const showBlank = () => {
    if (input.matches(".code, select")) return;
    input.placeholder = read() === null ? "null" : read() === "" ? "empty text" : "";
  };
  showBlank();
  input.id = id;
  input.addEventListener("input", showBlank);
  input.setAttribute("aria-describedby", `${errors.id} ${help.id}`);
  const kind = input.type === "file" ? "file" : slot.shape.type;
  const label = el("label", { for: id }, caption(slot, kind));
  const head = el("div.row", {}, label, slot.remove && button("Remove", slot.name, slot.remove));
  return { node: el("div.field", {}, head, node, errors, help), input, errors, read };
}

function group(slot, kind) {
  const { help, errors } = notes(slot);
  const [actions, body] = [el("span.controls"), el("div")];
  const remove = slot.remove && button("Remove", slot.name, slot.remove);
  const legend = el("legend", {}, caption(slot, kind));
  const foot = el("div.controls.foot", {}, actions, remove);
  const node = el("fieldset", { tabindex: -1 }, legend, help, errors, body, foot);
  return { node, errors, actions, body };
}

/** Those that the schema names, then any others that the value has. */
function members(shape, value, room, files = []) {
  const [named, required] = [new Set(shape.names), shape.required];
  const fields = new Map();
  for (const name of new Set([...named, ...value.keys()])) {
    const slot = {
      name: name.slice(0, MAX_NAME),
      shape: shape.member(name),
      required: required.has(name),
      takesFiles: files.includes(name),
    };
    fields.set(name, field(slot, value.get(name), room));
  }
  const entries = () => [...fields].map(([name, each]) => [name, each.read()]);
  return {
    nodes: [...fields.values()].map((each) => each.node),
    read: () => new Map(entries().filter(([, each]) => each !== undefined)),
    child: (name) => fields.get(name),
  };
}

/** It has no fields until it is added, so that a schema may hold itself. */
function objectField(slot, value, room) {
  const { node, errors, actions, body } = group(slot, "object");
  let inside;

  function show(next, space) {
    value = next;
    inside = isAbsent(value) ? null : members(slot.shape, value, space);
    const add = () => (show(present(slot.shape), newRoom()), focusIn(body));
    const leaveOut = () => (show(emptied(slot)), focusIn(actions));
    const needed = slot.isItem || (slot.required && !slot.shape.nullable);
    fill(body, inside?.nodes, value === null && el("p.hint", {}, "null"));
    if (inside) fill(actions, !needed && button("Leave out", slot.name, leaveOut));
    else fill(actions, button("Add", slot.name, add));
  }

  show(value, room);
  return { node, errors, read: () => inside?.read() ?? value, child: (at) => inside?.child(at) };
}

function listField(slot, value, room) {
  const { node, errors, actions, body } = group(slot, "list");
  let items = [];
  const values = () => items.map((each) => each.read() ?? null);

  function item(each, index, space) {
    const remove = () => {
      const rest = values().toSpliced(index, 1);
      show(rest.length || slot.required || slot.isItem ? rest : undefined, newRoom());
      focusIn(actions);
    };
    const [name, shape] = [`${slot.name} ${index + 1}`, slot.shape.item(index)];
    return field({ ...slot, name, shape, isItem: true, inUnion: false, remove }, each, space);
  }

  function show(next, space) {
    value = next;
    items = (value ?? []).map((each, index) => item(each, index, space));
    const blank = !items.length && { null: "null", array: "empty list" }[typeOf(value)];
    fill(body, items.map((each) => each.node), blank && el("p.hint", {}, blank));
  }

  function add() {
    const shape = slot.shape.item(items.length);
    const added = item(initial(shape, true) ?? blankItem(shape), items.length, newRoom());
    if (!items.length) fill(body);
    items.push(added);
    body.append(added.node);
    focusIn(added.node.querySelector(".field") ?? added.node);
  }

  show(value, room);
  fill(actions, button("Add an item", `to ${slot.name}`, add));
  return { node, errors, read: () => (items.length ? values() : value), child: (at) => items[at] };
}

const branchName = (shape) =>
  shape.text("title") || [shape.type || "JSON", ...shape.names.slice(0, 3)].join(" · ");

/** One of several kinds. If it may be left out, then that is the first choice. */
function unionField(slot, value, room, index) {
  const { node, errors, body } = group(slot, "");
  const { branches, nullable } = slot.shape;
  const mayBeBlank = nullable || !slot.required;
  const option = (each, at) => el("option", { value: at }, branchName(each));
  const blank = mayBeBlank && el("option", { value: "" });
  const kinds = el("select", { "aria-label": `Kind of ${slot.name}` }, blank, branches.map(option));
  let inside;

  function show(next, space) {
    const shape = branches[kinds.value];
    const kind = { ...slot, shape, inUnion: true, remove: null };
    inside = shape ? field(kind, next, space) : { read: () => next };
    fill(body, inside.node);
    if (blank) fill(blank, (shape ? emptied(slot) : next) === null ? "null" : "–");
  }

  kinds.addEventListener("change", () => {
    const shape = branches[kinds.value];
    show(shape ? (present(shape) ?? emptied({ ...slot, shape })) : emptied(slot), newRoom());
  });
  kinds.value = mayBeBlank && isAbsent(value) ? "" : index;
  show(value, room);
  node.classList.add("union");
  body.before(kinds);
  return { node, errors, read: () => inside.read(), child: (at) => inside.child?.(at) };
}

function field(slot, value, room) {
  const { shape } = slot;
  const size = Math.max(shape.names.length, value?.size ?? 0, Array.isArray(value) && value.length);
  room.left -= 1 + (shape.options ?? shape.branches).length / OPTIONS_AS_FIELD;
  if (room.left < 0) return plainField({ ...slot, shape: new Shape([]) }, value);
  if (size > MAX_MEMBERS || shape.options) return plainField(slot, value);
  const is = (type) => shape.type === type && (isAbsent(value) || typeOf(value) === type);
  const branch = shape.branches.findIndex((each) => isAbsent(value) || each.suits(value));
  if (branch >= 0) return unionField(slot, value, room, branch);
  if (is("object") && shape.names.length) return objectField(slot, value, room);
  return is("array") ? listField(slot, value, room) : plainField(slot, value);
}

export const hasFields = (shape) => shape.names.length > 0 && shape.names.length <= MAX_MEMBERS;

export const suitsFields = (value) => value instanceof Map && value.size <= MAX_FIELDS;

/** `files` names the arguments that are files. */
export const fields = (shape, value, files) => members(shape, value, newRoom(), files);
