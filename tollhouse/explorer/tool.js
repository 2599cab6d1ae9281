// One tool: what it is, its arguments as fields or as JSON, and the steps before a call.

import { post } from "./api.js";
import { askConsent } from "./consent.js";
import { jsonControl, reading } from "./controls.js";
import { draftOf, keepDraft } from "./drafts.js";
import { fields, hasFields, suitsFields } from "./form.js";
import { present } from "./initial.js";
import { brokenParts, parse, write } from "./json.js";
import { clearProblems, showProblems } from "./problems.js";
import { Shape } from "./schema.js";
import { byId, el, facts, fill, linkButton } from "./shared/dom.js";
import { most, priceText, rates } from "./words.js";

const NOT_AN_OBJECT = { path: [], message: "The arguments must be a JSON object." };
const CHANGED = "Nothing was sent: the request changed while it was being checked.";
const UNFIT = "This request does not fit the tool's schema.";

export class ToolCard {
  #inputs = el("div");
  #errors = el("p.error", { role: "alert" });
  #obstacle = el("p.banner.obstacle", { role: "status" });
  #toggle = linkButton("", () => this.#switchEditor());
  #anyway = linkButton("Send it anyway", () => this.#submit(true));
  #busy = false;
  #app;
  #tool;
  #onCall;
  #shape;
  #form;
  #call;
  #editor; // the one place that holds the arguments
  #asJson;

  /** `onCall` gets the id of each call that is placed. */
  constructor(app, tool, onCall) {
    [this.#app, this.#tool, this.#onCall] = [app, tool, onCall];
    const schema = parse(tool.schema);
    this.#shape = new Shape([schema], schema);
    const price = tool.price ? priceText(tool.price) : "free";
    this.#call = el("button.primary", {}, `Call for ${price}`);
    this.#toggle.hidden = !hasFields(this.#shape);
    this.#anyway.hidden = true;
    const shortcut = el("kbd", {}, "Ctrl + Enter");
    const actions = [this.#call, shortcut, this.#anyway, el("span.gap"), this.#toggle];
    this.#form = el(
      "form",
      {
        onsubmit: (event) => (event.preventDefault(), this.#submit(false)),
        onkeydown: (event) => this.#onKey(event),
        oninput: () => (this.#anyway.hidden = true),
        onchange: ({ target }) => target.type === "button" && (this.#anyway.hidden = true),
      },
      [this.#inputs, this.#errors, this.#obstacle, el("div.actions", {}, actions)],
    );
    this.node = el(
      "section.card",
      {},
      el("div.row", {}, el("h3", {}, tool.title || tool.name), el("code.route", {}, tool.route)),
      tool.description && el("p.description", {}, tool.description),
      tool.access && el("p.hint", {}, `It requires ${tool.access}.`),
      tool.price?.max && el("div.rates", {}, facts(rates(tool.price))),
      this.#form,
    );
    const draft = draftOf(tool.name);
    this.#show(draft ? parse(draft.json) : (present(this.#shape) ?? new Map()), draft?.asJson);
    keepDraft(tool.name, () => ({ json: write(this.#value()), asJson: this.#asJson }));
  }

  /** Why no call could go ahead now, or nothing. */
  setObstacle(text) {
    fill(this.#obstacle, text);
    this.#call.disabled = Boolean(text);
  }

  #value() {
    const value = this.#editor.read();
    return value === undefined ? new Map() : value;
  }

  #show(value, asJson) {
    this.#asJson = asJson || !hasFields(this.#shape) || !suitsFields(value);
    this.#toggle.textContent = this.#asJson ? "Back to the form" : "Edit as JSON";
    if (this.#asJson) {
      this.#editor = jsonControl(value);
      this.#editor.input.id = "arguments";
      const label = el("label", { for: "arguments" }, "Arguments ", el("span.hint", {}, "JSON"));
      fill(this.#inputs, el("div.field", {}, label, this.#editor.node));
    } else {
      this.#editor = fields(this.#shape, value, this.#tool.files);
      fill(this.#inputs, this.#editor.nodes);
    }
  }

  #complain(problems) {
    const { input, child } = this.#editor;
    clearProblems(this.#form);
    showProblems(this.#form, { input, child, errors: this.#errors }, problems);
  }

  /** Undefined, once it has said why, if the arguments are no JSON object. */
  async #arguments() {
    await Promise.all(reading);
    const value = this.#value();
    const problems = brokenParts(value);
    if (!problems.length && !(value instanceof Map)) problems.push(NOT_AN_OBJECT);
    this.#anyway.hidden = true;
    this.#complain(problems);
    return problems.length ? undefined : value;
  }

  async #switchEditor() {
    const value = await this.#arguments();
    if (value) this.#show(value, !this.#asJson);
  }

  #onKey(event) {
    if (event.key !== "Enter") return;
    const isShortcut = event.ctrlKey || event.metaKey;
    if (isShortcut || (event.repeat && event.target.type !== "textarea")) event.preventDefault();
    if (isShortcut && !event.repeat) this.#submit(false);
  }

  async #submit(anyway) {
    if (this.#busy || this.#call.disabled) return;
    this.#busy = true;
    this.#form.ariaBusy = "true";
    fill(byId("unsent"));
    try {
      await this.#checkAndCall(anyway);
    } catch (error) {
      // Outside the card, which a new price list may have replaced by now.
      fill(byId("unsent"), error.message).scrollIntoView({ block: "nearest" });
    } finally {
      this.#busy = false;
      this.#form.ariaBusy = "false";
    }
  }

  async #checkAndCall(anyway) {
    const [app, tool, value] = [this.#app, this.#tool, await this.#arguments()];
    if (!value) return;
    const order = { edition: app.edition, tool: app.tools.indexOf(tool), arguments: write(value) };
    const { problems, unchecked } = await post("check", order);
    // The dialog and the problems would seem to be about what the page shows now.
    const isShown = () => this.node.isConnected && write(this.#value()) === order.arguments;
    if ((tool.price || problems.length) && !isShown()) throw new Error(CHANGED);
    this.#complain(problems);
    this.#anyway.hidden = !problems.length;
    if (problems.length && !anyway) return;
    const warning = problems.length ? UNFIT : unchecked;
    if (tool.price && !(await askConsent(app, tool, warning))) return;
    const approved = tool.price ? most(tool.price) : 0;
    this.#onCall(await post("calls", { ...order, approved }));
  }
}
