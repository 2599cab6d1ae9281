// An answer: its words if it is a chat's, its text as sent, and its pictures and sounds.

import { download } from "./api.js";
import { indented, parse, typeOf, unescaped } from "./json.js";
import { el, fill } from "./shared/dom.js";
import { bytes } from "./words.js";

const NEAR_END_PIXELS = 30;
const MAX_TOKENS = 20_000; // JSON with more is left as it came, since each is a node to lay out

/** A box that stays at its end as it grows, unless the reader has scrolled up. */
class Box {
  text = "";

  constructor(spec, label) {
    this.node = el(spec, { tabindex: 0, "aria-label": label });
  }

  /** `more` replaces all from `start`, which is 0 for a page that has connected again. */
  write([start, more], follows) {
    const { node } = this;
    if (start === 0 && this.text) [this.text, node.textContent] = ["", ""];
    const atEnd = node.scrollHeight - node.scrollTop - node.clientHeight < NEAR_END_PIXELS;
    this.text += more;
    node.append(more);
    if (follows && atEnd) node.scrollTop = node.scrollHeight;
  }
}

export class AnswerView {
  #prose = new Box("div.answer.prose", "Answer");
  #sent = new Box("pre.answer", "Answer, as sent");
  #summary = el("summary", {}, "As sent");
  #folded = el("details.as-sent", {}, this.#summary);
  #media = el("div.media");
  #about = el("p.hint.about");
  #urls = [];
  #laidOut = false;
  #hasMedia = false;
  #path;
  #onGrow;

  constructor(path, onGrow) {
    [this.#path, this.#onGrow] = [path, onGrow];
    this.node = el("div", {}, this.#media, this.#sent.node, this.#about);
  }

  update(answer, more) {
    if (more.text[1]) this.#laidOut = false;
    if (more.prose[1]) this.#fold();
    if (more.prose[1]) this.#prose.write(more.prose, answer.is_stream);
    if (more.text[1]) this.#sent.write(more.text, answer.is_stream);
    this.#sent.node.hidden = !answer.is_text;
    const what = `${answer.type || "Unknown type"}, ${bytes(answer.size)}`;
    if (!answer.is_text) fill(this.#about, what);
    else fill(this.#about, answer.clipped && `${what}. Save it to see the rest.`);
    if (answer.ended && !this.#laidOut) this.#layOut(answer);
    if (answer.media.length && !this.#hasMedia) this.#showMedia(answer);
  }

  release() {
    for (const url of this.#urls) URL.revokeObjectURL(url);
  }

  /** Puts the text as sent out of the way of something better. */
  #fold() {
    if (this.#folded.parentNode) return;
    this.#sent.node.replaceWith(this.#prose.node, this.#folded);
    this.#folded.append(this.#sent.node);
  }

  #layOut(answer) {
    this.#laidOut = true;
    const { node, text } = this.#sent;
    const { clipped, type } = answer;
    const isJson = clipped ? /[/+]json$/.test(type) : typeOf(parse(text)) !== "broken";
    const tokens = isJson ? indented(text) : [];
    if (isJson && tokens.length <= MAX_TOKENS) {
      const coloured = ([token, kind]) => (kind ? el(`span.${kind}`, {}, unescaped(token)) : token);
      fill(node, tokens.map(coloured));
    } else if (/json|event-stream/.test(type) && unescaped(text) !== text) {
      const { scrollTop } = node;
      fill(node, unescaped(text)).scrollTop = scrollTop;
    }
  }

  async #showMedia({ media, is_text }) {
    this.#hasMedia = true;
    if (is_text) this.#fold();
    for (const [index, type] of media.entries()) {
      const blob = await download(`${this.#path}/media/${index}`).catch(() => null);
      if (!blob) return; // the call has been dropped, or the process has ended
      const src = URL.createObjectURL(new Blob([blob], { type }));
      this.#urls.push(src);
      const picture = () => el("img", { src, alt: "The tool's picture", onload: this.#onGrow });
      const sound = () => el("audio", { src, controls: true, onloadedmetadata: this.#onGrow });
      this.#media.append(type.startsWith("image/") ? picture() : sound());
    }
  }
}
