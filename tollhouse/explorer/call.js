// One call: how far it has got, its answer, its charge and its receipt.

import { AnswerView } from "./answer.js";
import { download, post } from "./api.js";
import { el, facts, fill, linkButton, save } from "./shared/dom.js";
import { money } from "./shared/money.js";
import { singular, usageText } from "./words.js";

const WAITS = {
  connecting: "Connecting to the app, and checking its evidence",
  waiting: "Sent. The app has not begun to answer",
  receiving: "The answer is arriving",
  settling: "Asking the manager for the fee and the receipt",
};

function status({ stage, status }) {
  if (stage === "stopped") return ["open", "Stopped"];
  if (stage === "failed") return ["bad", "Failed"];
  return status ? [status < 300 ? "good" : "bad", String(status)] : ["open", "Waiting"];
}

function charge(call) {
  if (call.charged) return `Charged ${money(call.charged)}`;
  if (call.doubt) return `May be charged. ${call.doubt}`;
  return call.stage in WAITS ? "" : "No charge";
}

function receiptView(receipt, saveButton) {
  const fields = facts([
    ["Call", receipt.call_id],
    ["Payer", receipt.payer],
    ["Time", new Date(receipt.time * 1000).toISOString().replace(".000", "")],
    ["Image", receipt.image_digest],
    ["Request hash", receipt.request_hash],
    ["Answer hash", receipt.response_hash],
  ]);
  const summary = el("summary", {}, "Receipt, signed by the attested key and checked");
  return el("div.row.receipt", {}, el("details", {}, summary, fields), saveButton);
}

export class CallCard {
  #status = el("span.pill");
  #charge = el("span.charge", { role: "status" });
  #usage = el("p.hint.usage");
  #wait = el("p.hint.wait");
  #note = el("p.error", { role: "alert" });
  #body = el("div");
  #receipt = el("div");
  #stop = this.#button("Stop", (path) => post(`${path}/stop`));
  #retry = this.#button("Retry without paying twice", (path) => post(`${path}/retry`));
  #save = this.#button("Save answer", async (path) => {
    save([await download(`${path}/answer`)], this.#call.answer.filename);
  });
  #saveReceipt = this.#button("Save receipt", async (path) => {
    save([await download(`${path}/receipt`)], `receipt-${this.#call.receipt.call_id}.json`);
  });
  #call;
  #answer;
  #onGrow;

  constructor(call, onGrow) {
    this.#onGrow = onGrow;
    const controls = el("span.controls", {}, this.#stop, this.#retry, this.#save);
    const head = el("div.row", {}, el("h3", {}, call.tool), this.#status, this.#charge, controls);
    const request = el("details.request", {}, el("summary", {}, "Arguments"));
    request.append(el("pre", {}, call.arguments));
    const parts = [this.#usage, this.#wait, this.#note, this.#body, this.#receipt, request];
    this.node = el("article.card.call", { id: `call-${call.id}`, tabindex: -1 }, head, parts);
  }

  #button(label, action) {
    const failed = (error) => fill(this.#note, error.message);
    return linkButton(label, () => action(`calls/${this.#call.id}`).catch(failed));
  }

  update(call) {
    const before = this.#call;
    this.#call = call;
    const [tone, word] = status(call);
    this.#status.className = `pill ${tone}`;
    fill(this.#status, word);
    if (this.#charge.textContent !== charge(call)) fill(this.#charge, charge(call));
    if (call.note !== before?.note) fill(this.#note, singular(call.note));
    fill(this.#usage, usageText(call.usage));
    this.showWait();

    if (call.answer?.serial !== before?.answer?.serial) {
      this.#answer?.release();
      this.#answer = new AnswerView(`calls/${call.id}`, this.#onGrow);
      fill(this.#body, this.#answer.node);
    }
    this.#answer?.update(call.answer, call.more);
    if (call.receipt && !before?.receipt) {
      fill(this.#receipt, receiptView(call.receipt, this.#saveReceipt));
    } else if (!call.receipt) fill(this.#receipt, el("p.hint.receipt", {}, call.no_receipt));

    this.#offer(this.#stop, call.stage in WAITS && call.stage !== "settling");
    this.#offer(this.#retry, call.can_retry);
    this.#offer(this.#save, call.answer?.size > 0 && call.answer.ended);
  }

  showWait() {
    const { stage, since } = this.#call;
    const seconds = Math.floor(Date.now() / 1000 - since);
    fill(this.#wait, stage in WAITS && `${WAITS[stage]}${seconds > 1 ? ` (${seconds} s)` : ""}…`);
  }

  remove() {
    this.#answer?.release();
    this.node.remove();
  }

  #offer(button, offered) {
    if (!offered && button === document.activeElement) this.node.focus({ preventScroll: true });
    button.hidden = !offered;
  }
}
