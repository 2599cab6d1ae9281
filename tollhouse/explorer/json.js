// Lays JSON out token by token. Parsing and printing it would round numbers and drop repeated keys.

const TOKENS = /"[^"\\]*(?:\\.[^"\\]*)*"|\{\s*\}|\[\s*\]|[{}[\],:]|[^\s"{}[\],:]+/g;
const MAX_INDENT = 20;

/** Pairs of text and its kind: "key", "string", "literal" or "" for punctuation. */
export function indented(json) {
  const tokens = json.match(TOKENS) ?? [];
  let depth = 0;
  const newLine = () => "\n" + "  ".repeat(Math.max(0, Math.min(depth, MAX_INDENT)));
  return tokens.map((token, index) => {
    if (token === "{" || token === "[") depth++;
    if (token === "}" || token === "]") depth--;
    if (token === "{" || token === "[" || token === ",") return [token + newLine(), ""];
    if (token === "}" || token === "]") return [newLine() + token, ""];
    if (token === ":") return [": ", ""];
    if (token.startsWith('"')) return [token, tokens[index + 1] === ":" ? "key" : "string"];
    return [token, "literal"];
  });
}

export function isJson(text) {
  try {
    JSON.parse(text);
    return true;
  } catch {
    return false;
  }
}
