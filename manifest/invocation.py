"""Turns a tool and its arguments into a request that can reach that tool alone.

Arguments often come from a model, so none may choose the route or the method.
"""

import base64
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from urllib.parse import quote, unquote

import msgspec

from tollhouse.manifest import overrides
from tollhouse.manifest.errors import quoted
from tollhouse.manifest.mcp_paths import tool_path
from tollhouse.manifest.model import Manifest, Tool
from tollhouse.manifest.patterns import PLACEHOLDER, REST, Pattern, Patterns, endpoint_pattern
from tollhouse.manifest.routes import RESERVED, BadPath, key_readings, route_key
from tollhouse.manifest.when import Unclear, with_strings
from tollhouse.wire.forms import Upload, form_body, url_encoded
from tollhouse.wire.strict_json import MAX_VALUES

MAX_TARGET = 16 * 1024  # half of a request head
MAX_FIELDS = 1000  # in a form, where common frameworks take no more

Members = Mapping[str, msgspec.Raw]
Invocation = tuple[str, str, bytes, str]  # method, target, body, and its Content-Type if it has one

_JSON = "application/json"
_LONGEST_ESCAPE = len(r"\u0041")
_KEPT_IN_PATHS = "%/:@!$&'()*+,;=[]{}"
# Some router or other takes each of these for structure, even when it arrives percent-encoded.
_STRUCTURE = re.compile(r"[/\\;]|%[0-9A-Fa-f]{2}|\A[.\s]*\Z")
_DATA_URL = re.compile(r"data:([^;,]{0,255})((?:;[^;,]{1,1024}){0,8});base64,")  # RFC 2397
_MEMBERS = msgspec.json.Decoder(dict[str, msgspec.Raw])
_ITEMS = msgspec.json.Decoder(list[msgspec.Raw])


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

    def request(
        self, tool: Tool, arguments: bytes, uploads: Sequence[Upload] = (), at: str = ""
    ) -> Invocation:
        """For a JSON object of arguments. Raises BadArguments.

        `at` is the tool's path with its parameters already filled in, and perhaps a query.
        """
        if not tool.endpoint:
            if self._is_mcp and not uploads:
                return "POST", tool_path(tool.name), arguments, _JSON
            lacking = "place for a file" if self._is_mcp else "endpoint"
            raise BadArguments(f"the tool {tool.name} has no {lacking}")
        method, target = tool.method or "POST", at or self._paths[tool.endpoint]
        bodiless = method in ("GET", "HEAD")
        if not (bodiless or tool.places or uploads or "{" in tool.endpoint):
            return method, target, _with_when(tool, arguments), _JSON
        if bodiless:
            _check_length(len(arguments) // _LONGEST_ESCAPE)
        members = _MEMBERS.decode(arguments)
        placed = _placed(tool, members, bodiless)
        if not at and "{" in target:
            target = self._filled(tool, members)
        elif stray := next(iter(placed["path"]), None):
            raise BadArguments(f"the argument {quoted(stray)} is already in the path")
        _check_length(sum(len(n) + len(v) for n, v in placed["query"].items()) // _LONGEST_ESCAPE)
        if query := url_encoded(_pairs(placed["query"], MAX_TARGET // 2)):
            target += ("&" if "?" in target else "?") + query
        _check_length(len(target))
        if tool.sends_form or uploads:
            return method, target, *_form(tool, placed, uploads)
        body = _json_body(tool, placed) if tool.places else arguments
        if bodiless or not body:
            return method, target, b"", ""
        return method, target, _with_when(tool, body), _JSON

    def routes_at(self, path: str) -> set[Pattern]:
        """Those that some reading of the path reaches. Raises BadPath."""
        readings = key_readings(route_key(path))
        return {pattern for reading in readings for pattern in self._routes.reached_by(reading)}

    def _filled(self, tool: Tool, members: Members) -> str:
        own = endpoint_pattern(tool.endpoint)

        def fill(found: re.Match[str]) -> str:
            return _segments(found[1], members, REST in own and found[0].endswith("...}"))

        path = quote(PLACEHOLDER.sub(fill, tool.endpoint), _KEPT_IN_PATHS)
        try:
            reached = self.routes_at(path)
        except BadPath as error:
            raise BadArguments(f"the arguments make no valid path: {error}") from None
        if reached - {own} or route_key(path).startswith(RESERVED):
            raise BadArguments(f"the arguments lead to another route than {tool.endpoint}")
        return path


def _placed(tool: Tool, members: Members, bodiless: bool) -> Mapping[str, Members]:
    """The arguments, by place. One that fills the path is in the body too, unless `in` names it."""
    places = dict.fromkeys(PLACEHOLDER.findall(tool.endpoint) if bodiless else (), "path")
    places.update(tool.places)
    placed: dict[str, dict[str, msgspec.Raw]] = defaultdict(dict)
    for name, value in members.items():
        place = places.get(name, "query" if bodiless else "body")
        placed["body" if place == "form" else place][name] = value
    return placed


def _with_when(tool: Tool, body: bytes) -> bytes:
    try:
        return with_strings(tool.when, body)
    except Unclear as error:
        raise BadArguments(str(error)) from None


def _json_body(tool: Tool, placed: Mapping[str, Members]) -> bytes:
    members = placed["body"]
    if "whole_body" not in tool.places.values():
        needless = tool.method == "DELETE" and not (members or tool.when)
        return b"" if needless else msgspec.json.encode(members)
    if members:
        raise BadArguments(f"the tool takes no argument {quoted(next(iter(members)))}")
    return b"".join(map(bytes, placed["whole_body"].values()))


def _form(
    tool: Tool, placed: Mapping[str, Members], uploads: Sequence[Upload]
) -> tuple[bytes, str]:
    for upload in uploads:
        if tool.places.get(upload.field) != "file":
            names = ", ".join(name for name, place in tool.places.items() if place == "file")
            raise BadArguments(
                f"the tool takes no file {quoted(upload.field)}; its `in` names {names or 'none'}"
            )
    files = [_upload(*pair) for pair in _pairs(placed["file"], MAX_FIELDS)]
    try:
        return form_body(_pairs(placed["body"], MAX_FIELDS), [*files, *uploads])
    except ValueError as error:
        raise BadArguments(str(error)) from None


def form_fields(arguments: bytes) -> list[tuple[str, str]]:
    """Of a JSON object, as a tool's form would have them. Raises ValueError."""
    return _pairs(_MEMBERS.decode(arguments), MAX_FIELDS)


def _upload(name: str, text: str) -> Upload:
    filename, media_type = name, None
    if found := _DATA_URL.match(text):
        given = dict(each.partition("=")[::2] for each in found[2].split(";"))
        filename, media_type = unquote(given.get("name", "")) or name, found[1]
        text = text[found.end() :]
    try:
        content = base64.b64decode(text.replace("\n", "").replace("\r", ""), validate=True)
    except ValueError:
        raise BadArguments(
            f"the argument {quoted(name)} is a file: give its bytes in base64, or as "
            '"data:audio/wav;name=a.wav;base64,..."'
        ) from None
    return Upload(name, filename, content, media_type)


def _check_length(characters: int) -> None:
    if characters > MAX_TARGET:
        raise BadArguments(f"the arguments make a URL longer than {MAX_TARGET} characters")


def _segments(name: str, members: Members, several: bool) -> str:
    written = bytes(members.get(name, b"null"))
    if written.startswith((b"null", b"{", b"[")):
        raise BadArguments(f'the argument "{name}" is needed, as a string or a number')
    text = _text(written)
    _check_length(len(text))
    if any(map(_STRUCTURE.search, text.removesuffix("/").split("/") if several else [text])):
        what = "the rest of a path, so no segment of it can"
        what = what if several else "one segment of a path, so it cannot"
        raise BadArguments(
            f'the argument "{name}" becomes {what} be blank or only dots, or hold a slash, '
            "backslash, semicolon or percent escape"
        )
    return quote(text, safe="/")


def _pairs(members: Members, most: int) -> list[tuple[str, str]]:
    """For a query or a form: one for each item of a list, and none for null."""
    pairs: list[tuple[str, str]] = []
    for name, value in members.items():
        is_list = (written := bytes(value)).startswith(b"[")
        is_huge = is_list and written.count(b",") > MAX_VALUES  # too costly even to count
        items = _ITEMS.decode(value) if is_list and not is_huge else [value]
        if is_huge or len(pairs) + len(items) > most:
            raise BadArguments(f"the arguments make more than {most} parameters")
        texts = [_text(item) for item in map(bytes, items) if item != b"null"]
        if texts and name.strip().lower() in overrides.PARAMETERS:
            raise BadArguments(f'the argument "{name}" would change the method of the request')
        pairs += ((name, text) for text in texts)
    return pairs


def _text(written: bytes) -> str:
    """A string is itself, and any other value is its JSON."""
    if written.startswith(b'"'):
        return msgspec.json.decode(written, type=str)
    return msgspec.json.format(written, indent=-1).decode()
