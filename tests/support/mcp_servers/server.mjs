// The same server on the official TypeScript SDKs, which know nothing of Tollhouse.
//
//     node server.mjs sessions|stateless|both-eras|modern-only PORT

import { randomUUID } from "node:crypto";
import { existsSync, writeFileSync } from "node:fs";
import { createServer } from "node:http";
import { setTimeout as sleep } from "node:timers/promises";
import { z } from "zod";

const [mode, port] = process.argv.slice(2);
const searches = [];
const text = (text) => ({ content: [{ type: "text", text }] });
const structured = (value) => ({ ...text(JSON.stringify(value)), structuredContent: value });

/** `about` reads what the two SDKs tell a tool in different ways. */
function withTools(server, about) {
  const add = (name, shape, run) =>
    server.registerTool(name, { inputSchema: z.object(shape) }, (given, extra) => {
      const { meta, notify, ...call } = about(extra);
      const report = async (message) => {
        const params = { progressToken: meta?.progressToken, progress: 1, total: 2, message };
        if (params.progressToken) await notify({ method: "notifications/progress", params });
      };
      return run(given, { report, ...call });
    });
  add("search", { query: z.string() }, async ({ query }, { report }) => {
    searches.push(query);
    await report(`looking for ${query}`);
    if (query === "nothing") throw new Error("nothing was found");
    return structured({ found: `all about ${query}`, words: query.split(" ").length });
  });
  const slow = { folder: z.string(), message: z.string().optional() };
  add("slow", slow, async ({ folder, message }, { report, signal }) => {
    await report(message);
    writeFileSync(`${folder}/begun`, "");
    while (!signal.aborted && !existsSync(`${folder}/go`)) await sleep(10);
    if (signal.aborted) writeFileSync(`${folder}/cancelled`, "");
    return text("finished");
  });
  const region = z.string().meta({ "x-mcp-header": "Region" });
  add("local", { region }, ({ region }) => text(region));
  add("status", {}, (_, { session, version }) =>
    structured({ searches, session: session ?? null, version }),
  );
  add("unlisted", {}, () => text(`not for sale ${searches.push("unlisted")}`));
  return server;
}

async function firstSdk() {
  const { McpServer } = await import("@modelcontextprotocol/sdk/server/mcp.js");
  const { StreamableHTTPServerTransport } =
    await import("@modelcontextprotocol/sdk/server/streamableHttp.js");
  const about = (extra) => ({
    meta: extra._meta,
    notify: extra.sendNotification,
    signal: extra.signal,
    session: extra.sessionId,
    version: extra.requestInfo.headers["mcp-protocol-version"],
  });
  const transports = new Map();
  return async (request, response) => {
    let transport = transports.get(request.headers["mcp-session-id"]);
    if (!transport) {
      transport = new StreamableHTTPServerTransport({
        sessionIdGenerator: mode === "sessions" ? randomUUID : undefined,
        onsessioninitialized: (id) => transports.set(id, transport),
        onsessionclosed: (id) => transports.delete(id),
      });
      if (mode === "stateless") response.on("close", () => transport.close());
      await withTools(new McpServer({ name: "library", version: "1" }), about).connect(transport);
    }
    await transport.handleRequest(request, response);
  };
}

async function secondSdk() {
  const { McpServer, createMcpHandler } = await import("@modelcontextprotocol/server");
  const { toNodeHandler } = await import("@modelcontextprotocol/node");
  const about = ({ mcpReq, http }) => ({
    meta: mcpReq._meta,
    notify: mcpReq.notify,
    signal: mcpReq.signal,
    version: http.req.headers.get("mcp-protocol-version"),
  });
  const make = () => withTools(new McpServer({ name: "library", version: "1" }), about);
  const legacy = mode === "modern-only" ? "reject" : "stateless";
  return toNodeHandler(createMcpHandler(make, { legacy }));
}

const handle = await (["sessions", "stateless"].includes(mode) ? firstSdk() : secondSdk());
createServer(handle).listen(Number(port), "127.0.0.1");
