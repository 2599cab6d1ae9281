// A form from a JSON Schema. Each field gives its value as JSON text, so no number is rounded.

import { el } from "./shared/dom.js";

const MAX_DEPTH = 3; // a deeper object is typed as JSON
const MAX_FIELDS = 200; // and so is a wider one
const PATTERNS = {
  integer: "-?(0|[1-9][0-9]*)",
  number: "-?(0|[1-9][0-9]*)(\\.[0-9]+)?([eE][+\\-]?[0-9]+)?",
};
let serial = 0;

const isObject = (value) => typeof value === "object" && value !== null && !Array.isArray(value);
const asText = (value) => (typeof value === "string" ? value : "");
const asNumber = (value) => (typeof value === "number" ? value : NaN);
const shown = (value) => (typeof value === "string" ? value : (JSON.stringify(value) ?? ""));

function hasFields(schema) {
  const count = isObject(schema.properties) ? Object.keys(schema.properties).length : 0;
  return count > 0 && count <= MAX_FIELDS;
}

/** "A string or null" is a string that may be left blank. */
function withoutNull(given) {
  const schema = isObject(given) ? given : {};
  const types = Array.isArray(schema.type) ? schema.type.map((type) => ({ type })) : null;
  const choices = schema.anyOf ?? schema.oneOf ?? types;
  if (!Array.isArray(choices)) return schema;
  const others = choices.filter((choice) => choice?.type !== "null");
  const nullable = others.length < choices.length;
  return others.length === 1 ? { ...schema, ...others[0], nullable } : { ...schema, type: null };
}

function choiceControl(values, schema) {
  const options = values.map((value) => {
    const json = JSON.stringify(value);
    const selected = json === JSON.stringify(schema.default);
    return el("option", { value: json, selected }, shown(value));
  });
  const node = el("select", {}, el("option", { value: "" }, "–"), options);
  return { node, json: () => node.value };
}

function textControl(schema) {
  const short = schema.format !== undefined || asNumber(schema.maxLength) <= 200;
  const node = short ? el("input") : el("textarea", { rows: 1 });
  node.value = shown(schema.default ?? "");
  return { node, json: () => node.value && JSON.stringify(node.value) };
}

function numberControl(schema) {
  const title = schema.type === "integer" ? "A whole number" : "A number";
  const node = el("input.short", { pattern: PATTERNS[schema.type], title });
  node.value = shown(schema.default ?? "");
  const problem = () => {
    if (!node.value) return "";
    const value = Number(node.value);
    if (value < asNumber(schema.minimum)) return `The least is ${schema.minimum}.`;
    return value > asNumber(schema.maximum) ? `The most is ${schema.maximum}.` : "";
  };
  node.addEventListener("input", () => node.setCustomValidity(problem()));
  return { node, json: () => node.value };
}

export function jsonControl(text, placeholder = "JSON") {
  const node = el("textarea.code", { rows: 1, placeholder, spellcheck: "false" });
  node.value = text;
  node.addEventListener("input", () => {
    try {
      JSON.parse(node.value || "null");
      node.setCustomValidity("");
    } catch (error) {
      node.setCustomValidity(`This is not JSON: ${error.message}`);
    }
  });
  return { node, json: () => node.value.trim() };
}

function control(schema) {
  if (Array.isArray(schema.enum)) return choiceControl(schema.enum, schema);
  if (schema.type === "boolean") return choiceControl([true, false], schema);
  if (schema.type === "string") return textControl(schema);
  if (schema.type === "integer" || schema.type === "number") return numberControl(schema);
  const example = schema.type === "array" ? "JSON, such as [1, 2]" : "JSON";
  return jsonControl(JSON.stringify(schema.default) ?? "", example);
}

/** `needed` is false inside an object that may itself be left out. */
function field(name, given, listed, needed, depth) {
  const schema = withoutNull(given);
  const required = listed && needed && !schema.nullable;
  const id = `field-${serial++}`;
  const note = [asText(schema.type), listed ? "required" : ""].filter(Boolean).join(", ");
  const caption = [el("bdi", {}, name), " ", el("span.hint", {}, note)];
  const help = el("p.hint", { id: `${id}-help` }, asText(schema.description));
  const blank = listed && needed && schema.nullable ? "null" : "";

  if (hasFields(schema) && depth < MAX_DEPTH) {
    const group = members(schema, required, depth + 1);
    const node = el("fieldset", {}, el("legend", {}, caption), help, group.nodes);
    return { node, json: () => group.json() || (required ? "{}" : blank) };
  }
  const input = control(schema);
  Object.assign(input.node, { id, required });
  input.node.setAttribute("aria-describedby", help.id);
  const node = el("div.field", {}, el("label", { for: id }, caption), input.node, help);
  return { node, json: () => input.json() || blank };
}

function members(schema, needed, depth) {
  const listed = new Set(Array.isArray(schema.required) ? schema.required : []);
  const fields = Object.entries(schema.properties).map(([name, each]) => ({
    name,
    ...field(name, each, listed.has(name), needed, depth),
  }));
  const json = () => {
    const given = fields.map((each) => [each.name, each.json()]).filter(([, value]) => value);
    const lines = given.map(([name, value]) => `${JSON.stringify(name)}: ${value}`);
    return lines.length ? `{${lines.join(", ")}}` : "";
  };
  return { nodes: fields.map((each) => each.node), json };
}

/** Null if the schema names no arguments. `json` is "" while every field is blank. */
export const schemaFields = (schema) => (hasFields(schema) ? members(schema, true, 1) : null);
