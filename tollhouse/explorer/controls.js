// The control for one plain value. Until it is edited it gives back the very value that it was
// given, and while it is blank it gives undefined.

import { Raw, isNumber, parse, pretty, write } from "./json.js";
import { el, fill, linkButton } from "./shared/dom.js";
import { bytes } from "./words.js";

const MAX_FILE_BYTES = 20 * 2 ** 20;
const DATA_URL = /^data:[^;,]*;name=([^;,]*);base64,/;

/** Files that have been chosen and not yet read. */
export const reading = new Set();

const shown = (value) => (typeof value === "string" && value ? value : write(value));

function control(node, given, edited) {
  let touched = false;
  node.addEventListener("input", () => (touched = true));
  return { node, input: node, read: () => (touched ? edited(node.value) : given) };
}

export function choiceControl(options, value) {
  const chosen = value === undefined ? "" : write(value);
  const option = (each) =>
    el("option", { value: write(each), selected: write(each) === chosen }, shown(each));
  const node = el("select", {}, el("option", { value: "" }, "–"), options.map(option));
  return control(node, value, (json) => (json ? parse(json) : undefined));
}

export function textControl(value, isShort) {
  const node = isShort ? el("input") : el("textarea", { rows: 1 });
  node.value = value ?? "";
  return control(node, value, (text) => text || undefined);
}

/** What is not a number is a string, which the check then explains. */
export function numberControl(value) {
  const node = el("input.short", { value: value?.text });
  const edited = (text) => (isNumber(text) ? new Raw(text) : text || undefined);
  return control(node, value, (text) => edited(text.trim()));
}

export function jsonControl(value) {
  const node = el("textarea.code", { rows: 1, placeholder: "JSON", spellcheck: "false" });
  node.value = value === undefined ? "" : pretty(value);
  return control(node, value, (text) => (text.trim() ? parse(text) : undefined));
}

export const isFile = (value) => typeof value === "string" && DATA_URL.test(value);

function dataUrl(file) {
  const head = `data:${file.type};name=${encodeURIComponent(file.name)};base64,`;
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(head + (reader.result.split(";base64,")[1] ?? ""));
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
}

function fileSummary(url) {
  const [head, name] = DATA_URL.exec(url);
  const size = ((url.length - head.length) * 3) / 4 - url.slice(-2).split("=").length + 1;
  return `${new URLSearchParams(`name=${name}`).get("name")}, ${bytes(Math.floor(size))}`;
}

/** Its value is a data URL, as a call by name takes a file. */
export function fileControl(value) {
  const input = el("input", { type: "file", onchange: choose });
  const chosen = el("p.chosen");

  function show(url, problem) {
    value = url;
    if (!url) input.value = "";
    const file = url && [el("bdi", {}, fileSummary(url)), " ", linkButton("Clear", () => show())];
    fill(chosen, file, problem && el("span.error", { role: "alert" }, problem));
  }

  function choose() {
    const [file] = input.files;
    if (!file) return show();
    if (file.size > MAX_FILE_BYTES) {
      return show(undefined, `A file may have ${bytes(MAX_FILE_BYTES)}; use tollhouse call.`);
    }
    const done = dataUrl(file)
      .then((url) => input.files[0] === file && show(url))
      .catch((error) => show(undefined, error.message))
      .finally(() => reading.delete(done));
    reading.add(done);
  }

  show(value);
  return { node: el("div", {}, input, chosen), input, read: () => value };
}
