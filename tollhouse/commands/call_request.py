"""Turns the URL and options of `tollhouse call` into the request that `Client.call` would make."""

from dataclasses import replace
from urllib.parse import unquote

from tollhouse.client.errors import BadRequest
from tollhouse.client.messages import invoke, tool_named
from tollhouse.client.options import RequestOptions
from tollhouse.client.uploads import Files
from tollhouse.manifest.mcp_paths import tool_named_by
from tollhouse.manifest.model import Tool
from tollhouse.manifest.patterns import endpoint_pattern
from tollhouse.manifest.routes import BadPath
from tollhouse.manifest.served import Served

Planned = tuple[str, str, RequestOptions]  # the method, the target, and what gives the body

_NO_OBJECT = "here --data must be a JSON object, of the arguments of a listed tool"


def request_by_name(served: Served | None, name: str, data: bytes, files: Files) -> Planned:
    return _with_arguments(served, tool_named(served, name), data, files, "")


def request_by_url(
    served: Served | None, target: str, method: str | None, data: bytes, files: Files
) -> Planned:
    path, _, query = target.partition("?")
    tools = _tools_at(served, path) if served else []
    method = method.upper() if method else _usual_method(tools, bool(data or files))
    tools = [tool for tool in tools if (tool.method or "POST") == method]
    if not tools:
        if data and files:
            raise BadRequest(_NO_OBJECT)
        return method, target, {"files": files} if files else _with_body(data, "application/json")
    # Among several, the data's own strings choose.
    tool = tools[0] if len(tools) == 1 else replace(tools[0], when={})
    if "{" in tool.endpoint and unquote(path) == tool.endpoint:  # the data fills it in
        method, target, body = _with_arguments(served, tool, data, files, "")
        return method, target + (query and ("&" if "?" in target else "?") + query), body
    takes_any_json = method not in ("GET", "HEAD") and not (files or tool.sends_form)
    if (takes_any_json and data and not _is_object(data)) or not (data or files):
        return method, target, _with_body(data, "application/json")
    return _with_arguments(served, tool, data, files, target)


def _with_arguments(
    served: Served | None, tool: Tool, data: bytes, files: Files, at: str
) -> Planned:
    if data and not _is_object(data):
        raise BadRequest(_NO_OBJECT)
    method, target, body, content_type = invoke(served, tool, data or b"{}", files, at)
    return method, target, _with_body(body, content_type)


def _is_object(json: bytes) -> bool:
    return json.lstrip().startswith(b"{")


def _with_body(body: bytes, content_type: str) -> RequestOptions:
    return {"body": body, "headers": {"Content-Type": content_type} if body else None}


def _tools_at(served: Served, path: str) -> list[Tool]:
    if served.manifest.mcp and (name := tool_named_by(path)):
        return [tool_named(served, name)]
    try:
        routes = served.invoker.routes_at(path)
    except BadPath:
        return []
    listed = served.manifest.tools
    return [tool for tool in listed if tool.endpoint and endpoint_pattern(tool.endpoint) in routes]


def _usual_method(tools: list[Tool], has_data: bool) -> str:
    """Of several, it never picks one that replaces or deletes."""
    methods = list(dict.fromkeys(tool.method or "POST" for tool in tools))
    if len(methods) == 1:
        return methods[0]
    for method in ("POST",) if has_data else ("GET", "POST"):
        if method in methods or not methods:
            return method
    raise BadRequest(f"this route has tools for {', '.join(methods)}; choose one with --method")
