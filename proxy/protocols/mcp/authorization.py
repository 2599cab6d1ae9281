"""Tells an MCP client where to get a token: RFC 9728's metadata, and RFC 6750's challenge."""

from typing import Final

from tollhouse.manifest.mcp_paths import escaped_path
from tollhouse.manifest.routes import route_key
from tollhouse.proxy.auth.mcp_audiences import OWN_PATH_SCOPE
from tollhouse.proxy.config.settings import Auth
from tollhouse.proxy.core.apps import App
from tollhouse.proxy.core.errors import method_not_allowed
from tollhouse.proxy.core.exchange import Reply, Request, send_json
from tollhouse.wire.mcp import PATH

METADATA_PATH: Final = "/.well-known/oauth-protected-resource"  # the endpoint's own path follows it


async def serve_metadata(app: App, auth: Auth, request: Request, reply: Reply) -> None:
    """Raises Refusal."""
    if request.method not in ("GET", "HEAD"):
        raise method_not_allowed("GET", "HEAD")
    metadata = {
        "resource": _url(app, request, request.path.removeprefix(METADATA_PATH)),
        "resource_name": app.name,
        "authorization_servers": [auth.issuer],
        "bearer_methods_supported": ["header"],
    }
    if scope := _scope_for(request, auth):
        metadata["scopes_supported"] = [scope]
    await send_json(reply, metadata)


def challenge(app: App, auth: Auth, request: Request, error: str | None) -> tuple[bytes, bytes]:
    said = {
        "realm": "tollhouse",
        "error": error,
        "scope": _scope_for(request, auth),
        "resource_metadata": _url(app, request, METADATA_PATH + request.path),
    }
    parameters = ", ".join(f'{name}="{value}"' for name, value in said.items() if value)
    return b"WWW-Authenticate", f"Bearer {parameters}".encode()


def _scope_for(request: Request, auth: Auth) -> str | None:
    return auth.pay_scope or (None if route_key(request.path).endswith(PATH) else OWN_PATH_SCOPE)


def _url(app: App, request: Request, path: str) -> str:
    """With the port and the spelling that the client used, since it compares them with its own."""
    port = request.fields[b"host"].partition(b":")[2]
    stated = f":{port.decode()}" if port.isdigit() and port != b"443" else ""
    return f"https://{app.hostname}{stated}{escaped_path(path)}"
