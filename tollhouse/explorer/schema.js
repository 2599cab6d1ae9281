// What a JSON Schema says of one value, as far as a form needs it. The app's author wrote the
// schema, so any keyword may hold anything, and references may loop or multiply.

import { affords } from "./effort.js";
import { Raw, typeOf, write } from "./json.js";

const MAX_PARTS = 200; // schemas that are visited to describe one value
const MAX_OPTIONS = 500; // a longer enum is typed
const MAX_TEXT = 2000;
// What an alternative does not inherit from the schema that lists it.
const CHOOSING = ["anyOf", "oneOf", "allOf", "$ref", "title", "description", "default"];

const asMap = (value) => (value instanceof Map ? value : new Map());
const asList = (value) => (Array.isArray(value) ? value : []);
const asText = (value) => (typeof value === "string" ? value.slice(0, MAX_TEXT) : "");

/** Only what is inside the schema. Anything else allows any value. */
function target(reference, root) {
  if (!/^#(\/|$)/.test(reference)) return undefined;
  const step = (at, name) =>
    Array.isArray(at) ? at[+name] : asMap(at).get(name.replaceAll("~1", "/").replaceAll("~0", "~"));
  try {
    return decodeURIComponent(reference).split("/").slice(1).reduce(step, root);
  } catch {
    return undefined; // a stray percent sign
  }
}

export class Shape {
  #root;
  #parts = []; // the schemas that all apply, the nearest first
  #visits;
  #unions; // those of which this is an alternative
  #loops = false; // it leads back to one of them, and so adds nothing to it
  nullable = false;
  /** The alternatives, if there are several besides null. */
  branches = [];

  constructor(schemas, root, visits = { left: MAX_PARTS }, unions = []) {
    [this.#root, this.#visits, this.#unions] = [root, visits, unions];
    for (const schema of schemas) this.#add(schema);
  }

  #add(schema) {
    if (!(schema instanceof Map) || this.#parts.includes(schema)) return;
    this.#loops ||= this.#unions.includes(schema);
    if (this.#loops || this.#visits.left-- <= 0 || !affords(schema)) return;
    this.#parts.push(schema);
    this.#add(target(asText(schema.get("$ref")), this.#root));
    for (const each of asList(schema.get("allOf"))) this.#add(each);

    const types = asList(schema.get("type")).map((type) => new Map([["type", type]]));
    const choices = asList(schema.get("anyOf") ?? schema.get("oneOf") ?? types);
    const others = choices.filter((each) => asMap(each).get("type") !== "null");
    this.nullable ||= others.length < choices.length;
    if (others.length === 1) this.#add(others[0]);
    else if (others.length > 1 && others.length <= MAX_PARTS && !schema.has("properties")) {
      const own = new Map([...schema].filter(([keyword]) => !CHOOSING.includes(keyword)));
      own.set("type", asText(schema.get("type")));
      const unions = [...this.#unions, schema];
      const shapes = others.map((each) => new Shape([each, own], this.#root, this.#visits, unions));
      const kinds = shapes.filter((each) => !each.#loops);
      this.nullable ||= kinds.some((each) => each.nullable);
      this.branches = kinds.flatMap((each) => (each.branches.length ? each.branches : each));
    }
  }

  #all(keyword) {
    return this.#parts.filter((part) => part.has(keyword)).map((part) => part.get(keyword));
  }

  get(keyword) {
    return this.#all(keyword)[0];
  }

  text(keyword) {
    return this.#all(keyword).map(asText).find(Boolean) ?? "";
  }

  /** NaN if it is not stated. */
  count(keyword) {
    return this.get(keyword) instanceof Raw ? Number(this.get(keyword).text) : NaN;
  }

  get type() {
    return this.text("type") || (this.get("properties") ? "object" : "");
  }

  /** Every value that it allows, if they are few. */
  get options() {
    if (this.#all("const").length) return [this.get("const")];
    const listed = asList(this.get("enum"));
    if (listed.length) return listed.length <= MAX_OPTIONS ? listed : null;
    if (this.type === "boolean") return [true, false];
    const ofBranches = this.branches.map((branch) => branch.options);
    return ofBranches.length && ofBranches.every(Boolean) ? ofBranches.flat() : null;
  }

  get names() {
    return [...new Set(this.#all("properties").flatMap((each) => [...asMap(each).keys()]))];
  }

  get required() {
    return new Set(this.#all("required").flatMap(asList));
  }

  member(name) {
    return new Shape(this.#all("properties").map((each) => asMap(each).get(name)), this.#root);
  }

  item(index) {
    const first = asList(this.get("prefixItems") ?? this.get("items"));
    return new Shape(index < first.length ? [first[index]] : this.#all("items"), this.#root);
  }

  /** Whether this is the alternative that a value was meant for, valid or not. */
  suits(value) {
    const type = this.type === "integer" ? "number" : this.type;
    if (this.options) return this.options.map(write).includes(write(value));
    if (type && type !== typeOf(value)) return false;
    if (!(value instanceof Map) || !this.names.length) return true;
    const names = new Set(this.names);
    const isTag = (name) => this.member(name).options?.length === 1;
    return [...value].every(
      ([name, each]) => names.has(name) && (!isTag(name) || this.member(name).suits(each)),
    );
  }
}
