// oidc-provider, with a sign-in page that takes anyone's word for who they are. Prints its URL.
import { generateKeyPairSync } from "node:crypto";
import { once } from "node:events";
import { createServer } from "node:http";
import { text } from "node:stream/consumers";
import Provider from "oidc-provider";

const PLATFORM = "urn:tollhouse:platform";
const SCOPES = "openid offline_access pay";
const FORM = `<form method="post">
  <label>Subject <input name="subject" autofocus></label>
  <label>Roles <input name="roles"></label>
  <button>Sign in</button></form>`;

// The provider's own pages load a font from the internet.
const page = (body) => `<!doctype html><title>Sign in</title>${body}`;
const show = (ctx, body) => Object.assign(ctx, { type: "html", body: page(body) });

const server = createServer().listen(0, "127.0.0.1");
await once(server, "listening");
const url = `http://127.0.0.1:${server.address().port}`;
const { privateKey } = generateKeyPairSync("rsa", { modulusLength: 2048 });
const rolesByGrant = new Map();
const lifetime = (_ctx, _token, client) => client.token_seconds ?? 3600;

const provider = new Provider(url, {
  jwks: { keys: [privateKey.export({ format: "jwk" })] },
  cookies: { keys: ["for tests"] },
  clients: [
    {
      client_id: "tollhouse",
      token_endpoint_auth_method: "none",
      grant_types: ["urn:ietf:params:oauth:grant-type:device_code", "refresh_token"],
      response_types: [],
    },
  ],
  scopes: SCOPES.split(" "),
  extraClientMetadata: { properties: ["roles", "token_seconds"] },
  ttl: { AccessToken: lifetime, ClientCredentials: lifetime },
  clientBasedCORS: () => true,
  expiresWithSession: () => false,
  issueRefreshToken: (_ctx, client) => client.grantTypeAllowed("refresh_token"),
  findAccount: (_ctx, sub) => ({ accountId: sub, claims: () => ({ sub }) }),
  extraTokenClaims: (ctx, token) => ({
    roles: rolesByGrant.get(token.grantId) ?? ctx.oidc.client.roles,
  }),
  renderError: (ctx, out) => Object.assign(ctx, { type: "json", body: out }),
  features: {
    devInteractions: { enabled: false },
    rpInitiatedLogout: { enabled: false },
    clientCredentials: { enabled: true },
    registration: { enabled: true },
    revocation: { enabled: true },
    deviceFlow: {
      enabled: true,
      userCodeInputSource: (ctx, _form, _out, error) => show(ctx, error?.name ?? "Enter the code"),
      userCodeConfirmSource: show,
      successSource: (ctx) => show(ctx, "Signed in"),
    },
    resourceIndicators: {
      enabled: true,
      defaultResource: (_ctx, _client, granted) => granted ?? PLATFORM,
      useGrantedResource: () => true,
      getResourceServerInfo: (_ctx, resource) => ({
        scope: "pay",
        audience: resource === PLATFORM ? "privasys-platform" : resource,
        accessTokenFormat: "jwt",
        jwt: { sign: { alg: "PS256" } },
      }),
    },
  },
});
provider.use(async (ctx, next) => {
  await next();
  if (ctx.body?.device_code) ctx.body.interval = 1; // or each login would take 5 s
});
provider.on("server_error", (_ctx, error) => console.error(error));

async function interact(request, response) {
  const { params } = await provider.interactionDetails(request, response);
  if (request.method === "GET") {
    return response.writeHead(200, { "Content-Type": "text/html" }).end(page(FORM));
  }
  const form = new URLSearchParams(await text(request));
  const accountId = form.get("subject");
  const grant = new provider.Grant({ accountId, clientId: params.client_id });
  grant.addOIDCScope(SCOPES);
  for (const resource of [params.resource ?? PLATFORM].flat()) {
    grant.addResourceScope(resource, "pay");
  }
  const grantId = await grant.save();
  if (form.get("roles")) rolesByGrant.set(grantId, form.get("roles").split(" "));
  const result = { login: { accountId }, consent: { grantId } };
  await provider.interactionFinished(request, response, result);
}

const provide = provider.callback();
server.on("request", (request, response) => {
  if (!request.url.startsWith("/interaction/")) return provide(request, response);
  interact(request, response).catch((error) => response.writeHead(400).end(String(error)));
});
console.log(url);
