"""Turns the URL and options of `tollhouse call` into the request that `Client.call` would make."""

from dataclasses import replace
from urllib.parse import unquote

from tollhouse.client.errors import BadRequest
from tollhouse.client.options import RequestOptions
from tollhouse.client.uploads import Files, read_uploads
from tollhouse.manifest.invocation import BadArguments
from tollhouse.manifest.model import Tool
from tollhouse.manifest.patterns import endpoint_pattern
from tollhouse.manifest.routes import BadPath
from tollhouse.manifest.served import Served


def request_for(
    served: Served | None, target: str, method: str | None, data: bytes, files: Files
) -> tuple[str, str, RequestOptions]:
    """The method, the target, and the options that give the body."""
    path, mark, query = target.partition("?")
    tools = _tools_at(served, path) if served else []
    method = method.upper() if method else _usual_method(tools, bool(data or files))
    tools = [tool for tool in tools if (tool.method or "POST") == method]
    is_object = data.lstrip().startswith(b"{")
    if served and tools and (is_object or (files and not data)):
        # Among several, the data's own strings choose.
        tool = tools[0] if len(tools) == 1 else replace(tools[0], when={})
        unfilled = "{" in tool.endpoint and unquote(path) == tool.endpoint
        try:
            method, target, body, content_type = served.invoker.request(
                tool, data or b"{}", read_uploads(files), "" if unfilled else target
            )
        except BadArguments as error:
            raise BadRequest(str(error)) from None
        if unfilled and query:
            target += ("&" if "?" in target else mark) + query
        return method, target, _with_body(body, content_type)
    if data and (files or (tools and method in ("GET", "HEAD"))):
        raise BadRequest("here --data must be a JSON object, of the arguments of a listed tool")
    return method, target, {"files": files} if files else _with_body(data, "application/json")


def _with_body(body: bytes, content_type: str) -> RequestOptions:
    return {"body": body, "headers": {"Content-Type": content_type} if body else None}


def _tools_at(served: Served, path: str) -> list[Tool]:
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
