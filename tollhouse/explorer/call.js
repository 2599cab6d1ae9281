// One call: its answer as it streams in, then its charge and its receipt.

import { placeOrder } from "./api.js";
import { money } from "./amounts.js";
import { el, facts, fill, linkButton as button, save } from "./shared/dom.js";
import { indented, isJson } from "./json.js";

const SHOWN_CHARACTERS = 200_000; // the rest can be saved
const RETRY_MS = 3_600_000; // well inside the day for which a manager remembers a key
const PICTURE = /^image\/(png|jpeg|gif|webp)\b/i;

class Answer {
  node = el("pre.answer", { tabindex: 0, "aria-label": "Answer" });
  pieces = [];
  #decoder = new TextDecoder();
  #characters = 0;

  constructor(type) {
    this.picture = PICTURE.exec(type)?.[0];
  }

  add(base64) {
    const binary = atob(base64);
    const bytes = new Uint8Array(binary.length);
    for (let index = 0; index < bytes.length; index++) bytes[index] = binary.charCodeAt(index);
    this.pieces.push(bytes);
    const room = SHOWN_CHARACTERS - this.#characters;
    if (this.picture || room < 0) return;
    const text = this.#decoder.decode(bytes, { stream: true });
    this.#characters += text.length;
    this.node.append(text.slice(0, room));
    if (text.length > room) this.node.append(el("span.hint", {}, "\n… Save it to see the rest."));
  }

  finish() {
    const text = this.node.textContent;
    if (this.picture) {
      const src = URL.createObjectURL(new Blob(this.pieces, { type: this.picture }));
      const onload = () => URL.revokeObjectURL(src);
      fill(this.node, el("img", { src, onload, alt: "The tool's answer" }));
    } else if (isJson(text)) {
      const coloured = ([token, kind]) => (kind ? el(`span.${kind}`, {}, token) : token);
      fill(this.node, indented(text).map(coloured));
    }
  }
}

function receiptView({ receipt, bundle }) {
  const fields = facts([
    ["Call", receipt.call_id],
    ["Payer", receipt.payer],
    ["Time", new Date(receipt.time * 1000).toISOString().replace(".000", "")],
    ["Image", receipt.image_digest],
    ["Request hash", receipt.request_hash],
    ["Answer hash", receipt.response_hash],
  ]);
  const summary = el("summary", {}, "Receipt, signed by the attested key and checked");
  const download = button("Save receipt", () => save([bundle], `receipt-${receipt.call_id}.json`));
  return el("div.row.receipt", {}, el("details", {}, summary, fields), download);
}

export class Call {
  #status = el("span.pill");
  #charge = el("span.charge", { role: "status" });
  #controls = el("span.controls");
  #body = el("div");
  #began = Date.now();
  #inDoubt = false;
  #order;
  #onEnd;

  /** `onEnd` gets the last event, which has the totals unless the page lost touch. */
  constructor(name, order, onEnd) {
    this.#order = order;
    this.#onEnd = onEnd;
    const title = el("h3", {}, name);
    const head = el("div.row", {}, title, this.#status, this.#charge, this.#controls);
    this.node = el("article.card.call", { tabindex: -1 }, head, this.#body);
  }

  async run() {
    const stopper = new AbortController();
    this.#show("", "Waiting");
    fill(this.#charge);
    fill(this.#body);
    this.#offer(button("Stop", () => stopper.abort()));
    let head, answer;
    let last = { kind: "failed", error: "the answer broke off", unknown: true };
    try {
      for await (const event of placeOrder(this.#order, stopper.signal)) {
        if (event.kind === "head") {
          head = event;
          this.#show(event.status < 300 ? "good" : "bad", String(event.status));
          fill(this.#body, (answer = new Answer(event.type)).node);
        } else if (event.kind === "piece") answer.add(event.data);
        else last = event;
      }
    } catch (error) {
      last.error = stopper.signal.aborted ? "You stopped the call." : error.message;
      last.unknown = !error.refused;
      if (stopper.signal.aborted) last.charged = head?.charged; // hanging up cancels no fee
    }
    this.#end(last, answer);
  }

  #end(last, answer) {
    if (last.kind === "failed") {
      this.#show("bad", "Failed");
      this.#body.append(el("p.error", { role: "alert" }, last.error));
    } else answer.finish();
    if (last.receipt) this.#body.append(receiptView(last));
    if (last.no_receipt) this.#body.append(el("p.error", {}, last.no_receipt));

    // A retry that fails says nothing about the attempt before it.
    this.#inDoubt = this.#order.approved > 0 && !last.charged && (last.unknown || this.#inDoubt);
    const verb = last.replayed ? "Charged once:" : "Charged";
    const unpaid = this.#inDoubt ? "May have been charged" : "No charge";
    fill(this.#charge, last.charged ? `${verb} ${money(last.charged)}` : unpaid);
    this.#offer(
      this.#inDoubt && button("Retry without paying twice", () => this.#retry()),
      answer?.pieces.length > 0 && button("Save answer", () => save(answer.pieces, "answer")),
    );
    this.#onEnd(last);
  }

  #retry() {
    if (Date.now() - this.#began < RETRY_MS) this.run();
    else this.#offer(el("span.hint", {}, "Too old to retry safely"));
  }

  #show(tone, text) {
    this.#status.className = `pill ${tone}`;
    this.#status.textContent = text;
  }

  #offer(...buttons) {
    if (this.#controls.contains(document.activeElement)) this.node.focus();
    fill(this.#controls, buttons);
  }
}
