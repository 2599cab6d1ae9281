"""Turns a tool and its arguments into a request that can reach that tool alone.

Arguments often come from a model, so none may choose the route or the method.
"""

import re
from collections.abc import Mapping
from urllib.parse import quote, urlencode

import msgspec

from tollhouse.manifest.mcp_paths import tool_path
from tollhouse.manifest.model import Manifest, Tool
from tollhouse.manifest.patterns import Patterns, endpoint_pattern
from tollhouse.manifest.routes import RESERVED, BadPath, key_readings, route_key
from tollhouse.manifest.when import Unclear, with_strings

MAX_TARGET = 16 * 1024  # half of a request head

_LONGEST_ESCAPE = len(r"\u0041")
_PLACEHOLDER = re.compile(r"\{([^{}/]+)\}")
_KEPT_IN_PATHS = "%/:@!$&'()*+,;=[]{}"
# Some router or other takes each of these for structure, even when it arrives percent-encoded.
_STRUCTURE = re.compile(r"[/\\;]|%[0-9A-Fa-f]{2}|\A[.\s]*\Z")
_METHOD_OVERRIDES = ("_method", ".method")
_MEMBERS = msgspec.json.Decoder(dict[str, msgspec.Raw])


class BadArguments(ValueError):
    """They make no request to the tool. The message is fit for whoever chose them."""


def callable_tools(manifest: Manifest) -> list[Tool]:
    """Those with a result that a caller could use. Configuring is for the owner, not an agent."""

    def configures(tool: Tool) -> bool:
        gate = manifest.configure
        if gate is None or (tool.method or "POST") not in ("POST", gate.method):
            return False
        return gate.matches(route_key(tool.endpoint))

    return [
        tool
        for tool in manifest.tools
        if (tool.endpoint or manifest.mcp)
        and tool.role != "config"
        and tool.method not in ("HEAD", "OPTIONS")
        and not route_key(tool.endpoint).startswith(RESERVED)
        and not configures(tool)
    ]


class Invoker:
    """Built once for a manifest."""

    def __init__(self, manifest: Manifest) -> None:
        self._is_mcp = bool(manifest.mcp)
        endpoints = {tool.endpoint for tool in manifest.tools if tool.endpoint}
        self._paths = {endpoint: quote(endpoint, _KEPT_IN_PATHS) for endpoint in endpoints}
        endpoints.update(manifest.status_paths)
        if manifest.configure:
            endpoints.add(manifest.configure.path)
        self._routes = Patterns((each, each) for each in set(map(endpoint_pattern, endpoints)))

    def request(self, tool: Tool, arguments: bytes) -> tuple[str, str, bytes]:
        """The method, target and body for a JSON object of arguments. Raises BadArguments."""
        if not tool.endpoint:
            if self._is_mcp:
                return "POST", tool_path(tool.name), arguments
            raise BadArguments(f"the tool {tool.name} has no endpoint")
        try:
            arguments = with_strings(tool.when, arguments)
        except Unclear as error:
            raise BadArguments(str(error)) from None
        method, path = tool.method or "POST", self._paths[tool.endpoint]
        bodiless = method in ("GET", "HEAD")
        if not bodiless and "{" not in path:
            return method, path, arguments
        if bodiless:
            _check_length(len(arguments) // _LONGEST_ESCAPE)
        members = _MEMBERS.decode(arguments)
        names = _PLACEHOLDER.findall(tool.endpoint)
        if names:
            path = self._filled(tool, members)
        if bodiless:
            path += _query({name: value for name, value in members.items() if name not in names})
        _check_length(len(path))
        return method, path, b"" if bodiless else arguments

    def _filled(self, tool: Tool, members: Mapping[str, msgspec.Raw]) -> str:
        filled = _PLACEHOLDER.sub(lambda found: _segment(found[1], members), tool.endpoint)
        path = quote(filled, _KEPT_IN_PATHS)
        try:
            key = route_key(path)
            reached = {p for reading in key_readings(key) for p in self._routes.reached_by(reading)}
        except BadPath as error:
            raise BadArguments(f"the arguments make no valid path: {error}") from None
        if reached - {endpoint_pattern(tool.endpoint)} or key.startswith(RESERVED):
            raise BadArguments(f"the arguments lead to another route than {tool.endpoint}")
        return path


def _check_length(characters: int) -> None:
    if characters > MAX_TARGET:
        raise BadArguments(f"the arguments make a URL longer than {MAX_TARGET} characters")


def _segment(name: str, members: Mapping[str, msgspec.Raw]) -> str:
    written = bytes(members.get(name, b"null"))
    if written.startswith((b"null", b"{", b"[")):
        raise BadArguments(f'the argument "{name}" is needed, as a string or a number')
    text = _text(written)
    _check_length(len(text))
    if _STRUCTURE.search(text):
        raise BadArguments(
            f'the argument "{name}" becomes one segment of a path, so it cannot be blank or only'
            " dots, or hold a slash, backslash, semicolon or percent escape"
        )
    return quote(text, safe="")


def _query(members: Mapping[str, msgspec.Raw]) -> str:
    written = {name: bytes(value) for name, value in members.items()}
    pairs = [(name, _text(value)) for name, value in written.items() if value != b"null"]
    for name, _ in pairs:
        if name.strip().lower() in _METHOD_OVERRIDES:
            raise BadArguments(f'the argument "{name}" would change the method of the request')
    return f"?{urlencode(pairs, quote_via=quote)}" if pairs else ""


def _text(written: bytes) -> str:
    """A string is itself, and any other value is its JSON."""
    if written.startswith(b'"'):
        return msgspec.json.decode(written, type=str)
    return msgspec.json.format(written, indent=-1).decode()
