// Tollhouse's sealed client for browsers: one ES module on WebCrypto, with no dependencies.
//
// It calls an app through a gateway that terminates TLS, and believes only what was sealed by the
// holder of one pinned key. Serve this file and the pin from an origin that the gateway does not
// control. `tollhouse browser-client` prints it.

const SINGLE_TYPE = "application/privasys-sealed+cbor";
const STREAM_TYPE = "application/privasys-sealed-stream+cbor";
const MAX_ENVELOPE_BYTES = 16 * 1024 * 1024;
const ENVELOPE_OVERHEAD_BYTES = 64;
const MAX_HEAD_BYTES = 16 * 1024;
const BLOB_FROM_BYTES = 64 * 1024; // Chromium uploads a large Blob much faster than an array
const WINDOW = 64; // how far out of order the enclave accepts requests
const LIFE_SECONDS = 300; // half of the most allowed, which leaves as much for skew either way
const IDLE_SECONDS = 600; // well inside the manager's default: an expired session leaves doubt
const BOOTSTRAP_MILLISECONDS = 30_000;
const [HEAD, DATA, END] = [0, 1, 2];
const CURVE = { name: "ECDH", namedCurve: "P-256" };
const OUR_HEADERS = ["x-billing-approved", "idempotency-key"];
// The gateway may neither follow us with cookies nor send us elsewhere.
const OUTER = { credentials: "omit", redirect: "error", cache: "no-store" };

export class TollhouseError extends Error {
  get name() {
    return this.constructor.name;
  }
}

/** The arguments make no valid request. Nothing was sent. */
export class BadRequest extends TollhouseError {}

/** No session could carry the request. The app did not get it. */
export class ConnectionFailed extends TollhouseError {}

/** The app offers another key than the pinned one. Attest it again for the value to pin. */
export class SessionKeyChanged extends ConnectionFailed {}

/** The page's own policy would not pay `price` credits. Nothing was charged. */
export class ConsentRefused extends TollhouseError {
  constructor(message, price) {
    super(message);
    this.price = price;
  }
}

/** The enclave answered 402: there is no payer, or the payer lacks credit. */
export class PaymentRefused extends TollhouseError {
  constructor(message, code) {
    super(message);
    this.code = code;
  }
}

/** No whole, sealed answer came. Repeat a paid call with this key to be charged at most once. */
export class OutcomeUnknown extends TollhouseError {
  constructor(cause, idempotencyKey) {
    super(`the outcome is unknown: ${cause?.message ?? cause}`, { cause });
    this.idempotencyKey = idempotencyKey;
  }
}

/** A Response whose status, headers and body all come from inside the seal. */
export class SealedResponse extends Response {
  #ending;

  constructor(body, init, ending) {
    super(body, init);
    this.#ending = ending;
  }

  /** The fee of `callId`, in credits. A replay names the first call's fee and adds none. */
  get charged() {
    return parseInt(this.#stated("x-billing-charged") ?? "0", 10);
  }

  /** The counts for which a metered price was charged. */
  get usage() {
    const counts = (this.#stated("x-billing-usage") ?? "").matchAll(/(\w+)=(\d+)/g);
    return Object.fromEntries([...counts].map(([, unit, count]) => [unit, Number(count)]));
  }

  /** Whether this is a stream whose fee comes at its end. `charged` is 0 until then. */
  get pending() {
    return this.ok && this.callId !== null && !this.#stated("x-billing-charged");
  }

  #stated(name) {
    return this.headers.get(name) ?? this.#ending.trailers[name];
  }

  get callId() {
    return this.headers.get("x-billing-call-id");
  }

  get replayed() {
    return this.headers.get("idempotent-replayed") === "true";
  }

  /** The manager's code, if it answered in the app's place. */
  get refusal() {
    return this.headers.get("x-tollhouse-refusal");
  }

  // A browser's own readers replace the stream's error, and its key, with a bare TypeError.
  async blob() {
    const reader = this.body?.getReader();
    const pieces = [];
    for (let read; reader && !(read = await reader.read()).done; ) pieces.push(read.value);
    return new Blob(pieces, { type: this.headers.get("content-type") ?? "" });
  }

  async arrayBuffer() {
    return (await this.blob()).arrayBuffer();
  }

  async bytes() {
    return new Uint8Array(await this.arrayBuffer());
  }

  async text() {
    return (await this.blob()).text();
  }

  async json() {
    return JSON.parse(await this.text());
  }
}

export class SealedClient {
  #origin;
  #pin;
  #token;
  #voucher;
  #consent;
  #spent = 0;
  #session;
  #opening;
  #tools;

  /**
   * `sessionKey` is what `tollhouse attest` shows. `token` is a string, or a function that gives
   * one. A price is approved if each of `maxPrice`, `budget` and `ask` that is given allows it;
   * with none, nothing is.
   */
  constructor(url, sessionKey, { token, voucher, maxPrice, budget, ask, ...unknown } = {}) {
    refuseUnknown(unknown);
    for (const [name, value] of Object.entries({ maxPrice, budget })) {
      if (value !== undefined && !(Number.isSafeInteger(value) && value >= 0)) {
        throw new BadRequest(`${name} must be a whole number of credits`);
      }
    }
    if (!/^B[\w-]{86}$/.test(sessionKey)) {
      throw new BadRequest("sessionKey must be the value that `tollhouse attest` shows");
    }
    if (!crypto.subtle) throw new BadRequest("WebCrypto needs a page on https or localhost");
    this.#origin = new URL(url).origin;
    this.#pin = sessionKey;
    this.#token = token;
    this.#voucher = voucher;
    this.#consent = { maxPrice, budget, ask };
  }

  /** Credits charged, and those of calls that are in flight or whose outcome is unknown. */
  get spent() {
    return this.#spent;
  }

  /** The price list. Only the pinned key's holder can seal it, and the two change together. */
  async tools() {
    this.#tools ??= this.#fetchTools().catch((error) => {
      this.#tools = undefined;
      throw error instanceof OutcomeUnknown ? new ConnectionFailed(error.cause.message) : error;
    });
    return structuredClone(await this.#tools);
  }

  /** Calls a tool by its name. The options are those of `fetch`. */
  async call(name, parameters = {}, options = {}) {
    const tool = (await this.tools()).find((each) => each.name === name);
    if (!tool?.endpoint) throw new BadRequest(`${this.#origin} has no tool "${name}" to call`);
    const { method, target, body } = await invocation(tool, parameters);
    return this.fetch(target, { ...options, method, body });
  }

  /** Any status is returned, except the enclave's 402. No redirect is followed. */
  async fetch(path, { method = "GET", headers, body, signal, idempotencyKey, ...unknown } = {}) {
    refuseUnknown(unknown);
    const request = await this.#request(path, method.toUpperCase(), headers, body);
    Object.assign(request, { signal, idempotencyKey });
    const tools = await this.tools();
    const listed = tools.filter((each) => each.endpoint === request.path);
    const tool = listed.find((each) => (each.method ?? "POST") === request.method) ?? listed[0];
    // The enclave takes a paid call's id once, but not that of one that a wallet made free. And
    // MCP reports a repeat as a failed tool, which would pass for a call that cost nothing.
    request.paysOnce = Boolean(tool) && !request.headers["x-privasys-wallet-proof"];
    const { price, when } = tool?.["x-privasys"] ?? {};
    const alike = listed.every((each) => each["x-privasys"]?.price?.credits === price?.credits);
    let text = price?.credits && alike && !price.max && !when ? `${price.credits} credits` : null;
    let response;
    if (!text) {
      // Only the enclave knows every spelling of a priced route, which tool a request is for, and
      // the text of a metered price. Its refusal names that.
      response = await this.#send(request, null);
      if (response.refusal !== "payer_required") text = response.headers.get("x-billing-price");
    }
    if (text) {
      const credits = Number(text.match(/\d+/)[0]);
      const offer = { tool: when ? undefined : tool, path: request.path, credits };
      response = await this.#pay(request, offer, text);
    }
    if (response.status === 402 && response.refusal) {
      throw new PaymentRefused((await response.json()).error, response.refusal);
    }
    return response;
  }

  async #fetchTools() {
    const path = "/__privasys/manifest";
    const request = { method: "GET", path, target: path, headers: {}, body: new Uint8Array() };
    const response = await this.#send(request, null);
    const served = response.ok ? await response.json() : {};
    if (![1, 2].includes(served.version) || !served.sealed_billing) {
      throw new ConnectionFailed(`${this.#origin} gave no price list that this client can use`);
    }
    if (!served["x-privasys"]?.mcp) return served.tools;
    // The enclave gives each tool of the app's own MCP server a plain route.
    const routeOf = ({ name }) => ({
      endpoint: `/__privasys/tools/${encodeURIComponent(name)}`,
      method: "POST",
    });
    return served.tools.map((tool) => (tool.endpoint ? tool : { ...tool, ...routeOf(tool) }));
  }

  async #request(path, method, given, body) {
    const url = path.startsWith("/") && new URL(this.#origin + path);
    if (!url) throw new BadRequest(`the path must start with "/", not "${path}"`);
    if (method === "HEAD") throw new BadRequest("the answer to HEAD has no body to seal");
    if (method === "GET" && body != null) throw new BadRequest("a sealed GET can have no body");
    const headers = new Headers(given);
    const ours = OUR_HEADERS.find((name) => headers.has(name));
    if (ours) throw new BadRequest(`the client sets the header ${ours} itself`);
    // With no type, the app is told that the body is JSON, which text usually is.
    const encoded = new Response(typeof body === "string" ? utf8(body) : body);
    const type = encoded.headers.get("content-type");
    if (type && !headers.has("content-type")) headers.set("content-type", type);
    return {
      method,
      path: url.pathname,
      target: url.pathname + url.search, // as the browser will send it, which the seal covers
      headers: Object.fromEntries(headers),
      body: new Uint8Array(await encoded.arrayBuffer()),
    };
  }

  async #pay(request, offer, text) {
    const { maxPrice, budget, ask } = this.#consent;
    const { credits } = offer;
    const refused = (why) =>
      new ConsentRefused(`${offer.path} charges ${text}, but ${why}`, credits);
    if (maxPrice === undefined && budget === undefined && !ask) {
      throw refused("no consent to pay was given");
    }
    if (credits > maxPrice) throw refused(`the most allowed is ${maxPrice}`);
    if (this.#spent + credits > budget) {
      throw refused(`the budget has only ${budget - this.#spent} left`);
    }
    this.#spent += credits;
    let counted = credits;
    const settle = (charged) => {
      this.#spent -= counted - charged;
      counted = charged;
    };
    try {
      if (ask && (await ask({ ...offer })) !== true) throw refused("it was declined");
      request.idempotencyKey ??= base64url(random(16));
      const response = await this.#send(request, text);
      if (response.pending) request.onEnd = () => settle(response.charged);
      else settle(!response.replayed || request.repeated ? response.charged : 0);
      return response;
    } catch (error) {
      if (!(error instanceof OutcomeUnknown)) settle(0);
      throw error;
    }
  }

  /** Sends the request, and once more if the session is said to have ended and that is safe. */
  async #send(request, approved) {
    const { method, idempotencyKey, signal } = request;
    const headers = { ...request.headers };
    if (!headers.authorization) {
      const token = await (typeof this.#token === "function" ? this.#token() : this.#token);
      if (token) headers.authorization = `Bearer ${token.trim()}`;
    }
    if (idempotencyKey) headers["idempotency-key"] = idempotencyKey;
    // Even a zero is sent, or a Wasm app or MCP would take an approval from the body.
    headers["x-billing-approved"] = approved ?? "0 credits";
    const id = base64url(random(16));
    const head = utf8(JSON.stringify({ id, exp: Math.floor(now()) + LIFE_SECONDS, headers }));
    const size = head.length + request.body.length + ENVELOPE_OVERHEAD_BYTES;
    if (head.length > MAX_HEAD_BYTES || size > MAX_ENVELOPE_BYTES) {
      throw new BadRequest("a sealed request may have 16 KiB of headers, and 16 MiB in all");
    }
    const plaintext = concat([bigEndian(head.length, 4), head, request.body]);
    const repeatable = approved ? request.paysOnce : method === "GET";

    let sent = false;
    const attempt = async () => {
      while (!this.#session?.usable) await this.#open();
      signal?.throwIfAborted();
      sent = true;
      return this.#session.send(request, id, plaintext);
    };
    try {
      return await attempt().catch(async (error) => {
        if (error?.unsealedStatus !== 401 || !repeatable) throw error;
        request.repeated = true; // so a replay's fee may be the first copy's
        const response = await attempt();
        // Only the app's own answer proves that the first copy never ran, and never will.
        if (approved && response.refusal) {
          throw new Error(`${error.message}, and the repeat was refused (${response.refusal})`);
        }
        return response;
      });
    } catch (error) {
      throw sent ? new OutcomeUnknown(error, idempotencyKey) : error;
    }
  }

  #open() {
    this.#opening ??= Session.open(this.#origin, this.#pin, this.#voucher)
      .then((session) => (this.#session = session))
      .finally(() => (this.#opening = undefined));
    return this.#opening;
  }
}

class Session {
  #counter = 0;
  #unanswered = new Set(); // counters, lowest first
  #usedAt = now();
  #ended = false;

  static async open(origin, pin, voucher) {
    // A new key each time, or a gateway that repeated a session id would repeat our nonces.
    const ours = await crypto.subtle.generateKey(CURVE, false, ["deriveBits"]);
    const point = new Uint8Array(await crypto.subtle.exportKey("raw", ours.publicKey));
    let opened, channel;
    try {
      const answer = await fetch(`${origin}/__privasys/session-bootstrap`, {
        ...OUTER,
        method: "POST",
        headers: { "content-type": "application/json" },
        body: JSON.stringify({ sdk_pub: base64url(point), encauth: voucher }),
        signal: AbortSignal.timeout(BOOTSTRAP_MILLISECONDS),
      });
      if (answer.status !== 200) throw new Error(`it answered ${answer.status}`);
      opened = await answer.json();
      channel = await Channel.agree(ours.privateKey, pin, opened.session_id);
    } catch (cause) {
      const message = `cannot open a sealed session with ${origin}: ${cause.message}`;
      throw new ConnectionFailed(message, { cause });
    }
    if (opened.enc_pub !== pin) {
      throw new SessionKeyChanged(
        `${origin} does not offer the pinned session key: the app, its prices or the manager's ` +
          "process has changed, or the gateway is lying",
      );
    }
    if (opened.encauth_reject) {
      throw new ConnectionFailed(`the voucher was refused: ${opened.encauth_reject}`);
    }
    const left = opened.expires_at - Math.floor(now()); // by another clock, so only a hint
    const idleSeconds = left >= 1 ? Math.min(IDLE_SECONDS, (left * 2) / 3) : IDLE_SECONDS;
    return Object.assign(new Session(), { origin, channel, idleSeconds });
  }

  /** A request that others overtake by more than the window would be refused as a replay. */
  get usable() {
    const [oldest = this.#counter] = this.#unanswered;
    const fresh = Math.abs(now() - this.#usedAt) < this.idleSeconds;
    return fresh && !this.#ended && this.#counter - oldest < WINDOW;
  }

  async send(request, id, plaintext) {
    const { method, target, signal } = request;
    const counter = this.#counter++;
    const sentAt = now();
    const marked = `${target}${target.includes("?") ? "&" : "?"}__sealed=2`;
    const headers = {
      authorization: `PrivasysSession ${this.channel.sessionId}`,
      "content-type": SINGLE_TYPE,
    };
    this.#unanswered.add(counter);
    try {
      let body = await this.channel.seal(counter, plaintext, method, marked);
      if (method === "GET") [headers["x-privasys-sealed"], body] = [base64url(body), undefined];
      else if (body.length > BLOB_FROM_BYTES) body = new Blob([body]);
      const outer = await fetch(this.origin + marked, { ...OUTER, method, headers, body, signal });
      const open = (envelope) => this.channel.open(envelope, method, marked);
      const response = await unseal(outer, open, id, request);
      this.#usedAt = sentAt;
      return response;
    } catch (error) {
      this.#ended ||= !signal?.aborted;
      throw error;
    } finally {
      this.#unanswered.delete(counter);
    }
  }
}

/** The cryptography of one session. Its user must never seal twice with one counter. */
export class Channel {
  static async agree(privateKey, sessionKey, sessionId) {
    const { subtle } = crypto;
    const theirs = await subtle.importKey("raw", fromBase64url(sessionKey), CURVE, false, []);
    const secret = await subtle.deriveBits({ name: "ECDH", public: theirs }, privateKey, 256);
    const input = await subtle.importKey("raw", secret, "HKDF", false, ["deriveBits"]);
    const salt = fromBase64url(sessionId);
    const derive = async (info, length) => {
      const how = { name: "HKDF", hash: "SHA-256", salt, info: utf8(info) };
      return new Uint8Array(await subtle.deriveBits(how, input, 8 * length));
    };
    const raw = await derive("privasys-session/v1", 32);
    const key = await subtle.importKey("raw", raw, "AES-GCM", false, ["encrypt", "decrypt"]);
    const outgoing = await derive("privasys-dir/c2s", 4);
    const incoming = await derive("privasys-dir/s2c", 4);
    // Both directions use one key, so only the prefixes keep their nonces apart.
    if (startsWith(outgoing, incoming)) throw new Error("its session id is not safe to use");
    return Object.assign(new Channel(), { sessionId, key, outgoing, incoming });
  }

  async seal(counter, plaintext, method, target) {
    const how = this.#parameters(this.outgoing, counter, method, target);
    const sealed = new Uint8Array(await crypto.subtle.encrypt(how, this.key, plaintext));
    const start = [0xa3, 0x61, ...utf8("v"), 1, 0x63, ...utf8("ctr"), ...cborHead(0x00, counter)];
    return concat([start, [0x62, ...utf8("ct")], cborHead(0x40, sealed.length), sealed]);
  }

  async open(envelope, method, target) {
    const { ctr, ct } = readEnvelope(envelope);
    const how = this.#parameters(this.incoming, ctr, method, target);
    try {
      return new Uint8Array(await crypto.subtle.decrypt(how, this.key, ct));
    } catch {
      throw new Error("the answer was altered, or sealed for something else");
    }
  }

  #parameters(prefix, counter, method, target) {
    const additionalData = utf8(`${method}:${target}:${this.sessionId}`);
    return { name: "AES-GCM", iv: concat([prefix, bigEndian(counter, 8)]), additionalData };
  }
}

/** Gives only what the enclave sealed for this very request, in order and to its true end. */
async function unseal(outer, open, id, request) {
  const type = outer.headers.get("content-type")?.split(";")[0];
  const source = new ByteSource(outer.body);
  const ending = { trailers: {} };
  let index = 0;
  const frame = async (...kinds) => {
    const length = number(await source.take(4));
    if (!length) throw new Error("the stream was cut before its sealed end");
    const plaintext = await open(await source.take(length));
    const kind = plaintext[20];
    const expected = concat([fromBase64url(id), bigEndian(index++, 4)]);
    if (!startsWith(plaintext, expected) || !kinds.includes(kind)) {
      throw new Error("a frame is missing, out of order or from another answer");
    }
    const payload = plaintext.subarray(21);
    if (kind !== END) return payload;
    ending.trailers = JSON.parse(new TextDecoder().decode(payload) || "{}");
    request.onEnd?.();
    return null;
  };
  const pull = async (controller) => {
    try {
      const piece = await frame(DATA, END);
      if (piece) return controller.enqueue(piece);
      controller.close();
    } catch (error) {
      source.cancel();
      controller.error(new OutcomeUnknown(error, request.idempotencyKey));
    }
  };

  try {
    let text, body;
    if (type === SINGLE_TYPE) {
      const plaintext = await open(await source.take());
      const end = 4 + number(plaintext.subarray(0, 4));
      [text, body] = [plaintext.subarray(4, end), plaintext.subarray(end)];
    } else if (type === STREAM_TYPE) {
      text = await frame(HEAD);
      body = new ReadableStream({ pull, cancel: () => source.cancel() });
    } else {
      const error = new Error(`an unsealed ${outer.status} came instead`);
      throw Object.assign(error, { unsealedStatus: outer.status });
    }
    const { id: answered, status, headers } = JSON.parse(new TextDecoder().decode(text));
    if (answered !== id) throw new Error("the answer to another request came instead");
    const bodiless = [204, 205, 304].includes(status);
    return new SealedResponse(bodiless ? null : body, { status, headers }, ending);
  } catch (error) {
    source.cancel();
    throw error;
  }
}

class ByteSource {
  #reader;
  #rest = new Uint8Array();

  constructor(stream) {
    this.#reader = (stream ?? new Blob().stream()).getReader();
  }

  /** That many bytes or, with no count, all that are left. */
  async take(count = Infinity) {
    const pieces = [this.#rest];
    for (let size = this.#rest.length; size < count; size += pieces.at(-1).length) {
      if (size > MAX_ENVELOPE_BYTES) throw new Error("an envelope is too large");
      const { done, value } = await this.#reader.read();
      if (done && count === Infinity) break;
      if (done) throw new Error("the stream was cut before its sealed end");
      pieces.push(value);
    }
    const all = pieces.length > 1 ? concat(pieces) : pieces[0];
    this.#rest = all.subarray(count);
    return all.subarray(0, count);
  }

  cancel() {
    this.#reader.cancel().catch(() => {});
  }
}

function readEnvelope(bytes) {
  const malformed = () => new Error("the answer is not a sealed envelope");
  let at = 0;
  const take = (count) => bytes.subarray(at, (at += count));
  const head = (major) => {
    const extra = bytes[at++] - major;
    if (!(extra >= 0 && extra < 28)) throw malformed();
    return extra < 24 ? extra : number(take(2 ** (extra - 24)));
  };
  if (head(0xa0) !== 3) throw malformed();
  const members = new Map();
  for (let left = 3; left; left--) {
    const name = new TextDecoder().decode(take(head(0x60)));
    members.set(name, name === "ct" ? take(head(0x40)) : head(0x00));
  }
  const { v, ctr, ct } = Object.fromEntries(members);
  if (v !== 1 || !Number.isSafeInteger(ctr) || !ct || at !== bytes.length) throw malformed();
  return { ctr, ct };
}

function cborHead(major, value) {
  if (value < 24) return [major + value];
  const power = [2 ** 8, 2 ** 16, 2 ** 32, Infinity].findIndex((limit) => value < limit);
  return [major + 24 + power, ...bigEndian(value, 2 ** power)];
}

/** The request that calls a tool, by the rules of the manager's own Invoker. */
async function invocation(tool, parameters) {
  const method = tool.method ?? "POST";
  const { in: stated = {}, when } = tool["x-privasys"] ?? {};
  const places = new Map(Object.entries(stated));
  const given = new Map(Object.entries(parameters).filter(([, value]) => value !== undefined));
  const path = tool.endpoint.replace(/\{([^{}/]+?)(\.\.\.)?\}/g, (_, name, rest) => {
    const value = typeof given.get(name) === "object" ? "" : String(given.get(name) ?? "");
    const segments = rest ? value.replace(/\/$/, "").split("/") : [value];
    // A router might take any of these for structure, and so reach another tool's route.
    if (segments.some((segment) => /[/\\;]|%[0-9a-f]{2}|^[.\s]*$/i.test(segment))) {
      const what = rest ? "the rest" : "one segment";
      throw new BadRequest(`the tool ${tool.name} needs "${name}", as ${what} of a path`);
    }
    if (method === "GET") places.set(name, "path");
    return value.split("/").map(encodeURIComponent).join("/");
  });
  const usual = method === "GET" ? "query" : "body";
  const at = (...wanted) => [...given].filter(([n]) => wanted.includes(places.get(n) ?? usual));
  const has = (place) => Object.values(stated).includes(place);
  const query = urlEncoded(pairs(at("query")));
  const request = { method, target: query ? `${path}?${query}` : path };
  if (has("form") || has("file")) {
    return { ...request, body: await formBody(pairs(at("body", "form")), pairs(at("file"))) };
  }
  const members = at("body");
  let json = Object.fromEntries(members);
  if (has("whole_body")) {
    if (members.length) throw new BadRequest(`the tool takes no argument "${members[0][0]}"`);
    json = at("whole_body")[0]?.[1];
  }
  const needless = method === "DELETE" && places.size && !members.length && !has("whole_body");
  if (method === "GET" || json === undefined || (needless && !when)) return request;
  return { ...request, body: JSON.stringify(withStrings(tool, json)) };
}

/** For a query or a form: one for each item of a list, and none for null. */
function pairs(members) {
  const all = members.flatMap(([name, value]) => [value].flat().map((item) => [name, item]));
  const sent = all.filter(([, item]) => item != null);
  if (sent.some(([name]) => /^\s*[_.]method\s*$/i.test(name))) {
    throw new BadRequest("an argument would change the method of the request");
  }
  return sent;
}

const asText = (value) => (typeof value === "string" ? value : JSON.stringify(value));
const urlEncoded = (fields) =>
  fields.map((pair) => pair.map((each) => encodeURIComponent(asText(each))).join("=")).join("&");

/** FormData would pick a new boundary each time, and a retry must be the same bytes. */
async function formBody(fields, files) {
  if (!files.length) {
    return new Blob([urlEncoded(fields)], { type: "application/x-www-form-urlencoded" });
  }
  const escaped = (text) => text.replace(/["\\\x00-\x1f\x7f]/g, encodeURIComponent);
  const head = (name) => `Content-Disposition: form-data; name="${escaped(name)}"`;
  const parts = fields.map(([name, value]) => [`${head(name)}\r\n\r\n`, asText(value)]);
  for (const [name, value] of files) {
    const file = asFile(name, value);
    const type = `Content-Type: ${file.type || "application/octet-stream"}`;
    parts.push([`${head(name)}; filename="${escaped(file.name)}"\r\n${type}\r\n\r\n`, file]);
  }
  const digest = await crypto.subtle.digest("SHA-256", await new Blob(parts.flat()).arrayBuffer());
  const hex = (byte) => byte.toString(16).padStart(2, "0");
  const boundary = Array.from(new Uint8Array(digest, 0, 20), hex).join("");
  const pieces = parts.flatMap((part) => [`--${boundary}\r\n`, ...part, "\r\n"]);
  const type = `multipart/form-data; boundary=${boundary}`;
  return new Blob([...pieces, `--${boundary}--\r\n`], { type });
}

function asFile(name, value) {
  if (value instanceof Blob || value instanceof ArrayBuffer || ArrayBuffer.isView(value)) {
    return new File([value], value.name ?? name, { type: value.type });
  }
  try {
    const [start = "", type, more] = value.match(/^data:([^;,]*)([^,]*);base64,/) ?? [];
    const filename = decodeURIComponent(more?.match(/;name=([^;]+)/)?.[1] ?? "") || name;
    return new File([fromBase64url(value.slice(start.length))], filename, { type });
  } catch {
    throw new BadRequest(`the argument "${name}" is a file: give a Blob, bytes or base64`);
  }
}

/** Adds the strings that tell a tool from the others on its route. */
function withStrings(tool, parameters) {
  const whole = tool["x-privasys"]?.when ? structuredClone(parameters) : parameters;
  for (const [pointer, value] of Object.entries(tool["x-privasys"]?.when ?? {})) {
    if (value === null) continue;
    const unescaped = (step) => step.replaceAll("~1", "/").replaceAll("~0", "~");
    const steps = pointer.split("/").slice(1).map(unescaped);
    const own = (object, key, absent) => {
      if (!Object.hasOwn(object, key)) {
        Object.defineProperty(object, key, { value: absent, enumerable: true });
      }
      return object[key];
    };
    const last = steps.pop();
    const parent = steps.reduce((object, step) => own(object, step, {}), whole);
    if (own(parent, last, value) !== value) {
      throw new BadRequest(`${pointer} must be "${value}" for this tool, or absent`);
    }
  }
  return whole;
}

/** A misspelt `maxPrice` must not be ignored. */
function refuseUnknown(options) {
  for (const name of Object.keys(options)) throw new BadRequest(`there is no option "${name}"`);
}

function concat(parts) {
  const whole = new Uint8Array(parts.reduce((size, part) => size + part.length, 0));
  let at = 0;
  for (const part of parts) {
    whole.set(part, at);
    at += part.length;
  }
  return whole;
}

const now = () => Date.now() / 1000;
const utf8 = (text) => new TextEncoder().encode(text);
const random = (count) => crypto.getRandomValues(new Uint8Array(count));
const number = (bytes) => bytes.reduce((value, byte) => value * 256 + byte, 0);
const startsWith = (bytes, start) => start.every((byte, at) => bytes[at] === byte);
const bigEndian = (value, length) =>
  Uint8Array.from({ length }, (_, at) => Math.floor(value / 256 ** (length - 1 - at)) % 256);
const base64url = (bytes) =>
  btoa(String.fromCharCode(...bytes)).replaceAll("+", "-").replaceAll("/", "_").replaceAll("=", "");
const fromBase64url = (text) =>
  Uint8Array.from(atob(text.replaceAll("-", "+").replaceAll("_", "/")), (c) => c.charCodeAt(0));
