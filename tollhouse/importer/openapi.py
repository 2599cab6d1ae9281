"""Makes a tool of each operation in an OpenAPI 3.0 or 3.1 description."""

import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any

import msgspec

from tollhouse.importer.arguments import Arguments
from tollhouse.importer.draft import RULES, Draft, Json, unused
from tollhouse.importer.schemas import Schemas
from tollhouse.importer.sources import read_description
from tollhouse.manifest.document import is_matchable
from tollhouse.manifest.errors import ManifestError, quoted
from tollhouse.manifest.fields import MAX_BYTES, Fields

_METHODS = ("get", "post", "put", "patch", "delete")  # the others give a caller no result
_PLACES = ("path", "query", "header", "cookie")
_PARAMETER = re.compile(r"\{([^{}/]+)\}")
_ORIGIN = re.compile(r"^([^/]*//[^/]*|\.?(?=/)|\.$)")
_TAKES_THE_REST = re.compile(r"(\+|\.\.\.|:path)$")  # as AWS, Go and Starlette write it
_MOST_BYTES = MAX_BYTES * 3 // 4  # a label is base64


def import_openapi(source: str, only: Sequence[str], base_path: str | None) -> Draft:
    """`only` holds patterns of paths. Raises ManifestError."""
    description = read_description(source)
    try:
        return _draft(_checked(description), only, base_path)
    except ManifestError as error:
        raise ManifestError(f"{source}: {error}") from None


def _draft(top: Fields, only: Sequence[str], base_path: str | None) -> Draft:
    schemas = Schemas(top.members)
    draft = Draft({"undeclared": "deny", **top.child(RULES).members})
    names: set[str] = set()
    bases: set[str] = set()
    size = 0
    for path, method, item, operation in _operations(top, schemas):
        base = _base_path(operation, item, top) if base_path is None else base_path
        whole = "/" + "/".join(filter(None, [base.strip("/"), path[1:]]))
        route = f"{method} {quoted(whole)[1:-1]}"
        if only and not any(_fits(each, pattern) for pattern in only for each in (path, whole)):
            draft.left_out.append((method, whole))
            continue
        if not is_matchable(_PARAMETER.sub("{x}", whole)):
            draft.left_out.append((method, whole))
            draft.notes.append(f"{route} is left out: a price cannot be tied to such a path")
            continue
        try:
            arguments = Arguments(schemas)
            tool = _tool(method, whole, item, operation, schemas, arguments)
            size += len(msgspec.json.encode(tool))
        except RecursionError:
            raise ManifestError(f"{route}: its schemas are nested too deeply") from None
        except ManifestError as error:
            raise ManifestError(f"{route}: {error}") from None
        if size > _MOST_BYTES:
            raise ManifestError(
                f"the first {len(names) + 1} operations already overfill a label, which holds "
                f"{MAX_BYTES} bytes; choose the paths to sell, as in --only '/v1/audio/*'"
            )
        names.add(name := unused(_name(operation, method, path), names))
        bases.add(base.strip("/"))
        draft.tools.append({"name": name, **tool})
        draft.notes += (f"{route}: {note}" for note in arguments.notes)
    if base_path is None:
        draft.notes += (
            f"paths begin {quoted('/' + base)}, as `servers` says; if the service itself does not "
            "have that prefix, pass --base-path /"
            for base in sorted(filter(None, bases))
        )
    return draft


def _checked(description: Any) -> Fields:
    if not (isinstance(description, dict) and description.keys() & {"openapi", "swagger"}):
        raise ManifestError("this is no OpenAPI description: it has no `openapi` at its top")
    version = description.get("openapi", description.get("swagger"))
    if not re.match(r"3(\.[01](\.|$)|$)", str(version).strip()):
        raise ManifestError(f"its version is {quoted(version)}; convert it to OpenAPI 3.0 or 3.1")
    return Fields(description)


def _operations(top: Fields, schemas: Schemas) -> Iterator[tuple[str, str, Fields, Fields]]:
    for path, value in top.child("paths").members.items():
        if path.startswith("x-"):
            continue
        item = Fields(schemas.resolved(value) or {}, f"{quoted(path)}: ")
        for method in item.members:
            if method.lower() in _METHODS:
                operation = Fields(item.child(method).members)
                yield "/" + path.removeprefix("/"), method.upper(), item, operation


def _fits(path: str, pattern: str) -> bool:
    """/a and /a/ are one route, so they go together."""
    return fnmatchcase(path.rstrip("/"), pattern.rstrip("/"))


def _base_path(*holders: Fields) -> str:
    servers = [server for holder in holders for server in holder.get("servers", list) or []]
    server = Fields(servers[0] if servers else {}, path="servers[0]")
    variables = server.child("variables")
    url = _PARAMETER.sub(
        lambda found: str(variables.child(found[1]).members.get("default", "")), server.text("url")
    )
    return _ORIGIN.sub("", url)


def _name(operation: Fields, method: str, path: str) -> str:
    """One that strict MCP hosts accept."""
    given = str(operation.members.get("operationId") or "")
    names = (re.sub(r"[^A-Za-z0-9_-]+", "_", each).strip("_") for each in (given, path))
    return next(names) or f"{method.lower()}_{next(names)}".rstrip("_")


def _parameter(value: object) -> Fields:
    parameter = Fields(value, path="parameters[]")
    if parameter.text("in") not in _PLACES:
        parameter.refuse("in", f"one of {', '.join(_PLACES)}")
    if not parameter.text("name"):
        parameter.refuse("name", "a name")
    return parameter


def _tool(
    method: str, path: str, item: Fields, operation: Fields, schemas: Schemas, arguments: Arguments
) -> Json:
    listed = (item.get("parameters", list) or []) + (operation.get("parameters", list) or [])
    each = (_parameter(schemas.resolved(parameter)) for parameter in listed)
    parameters = {(parameter.text("in"), parameter.text("name")): parameter for parameter in each}

    def placeholder(found: re.Match[str]) -> str:
        bare = _TAKES_THE_REST.sub("", found[1])
        given = parameters.get(("path", found[1])) or parameters.get(("path", bare)) or Fields({})
        name = unused(re.sub(r"[^A-Za-z0-9_-]", "_", bare) or "rest", arguments.places)
        arguments.add_to_path(name, given)
        takes_rest = bare != found[1] or given.members.get("x-multi-segment")
        return f"{{{name}...}}" if takes_rest and found.end() == len(path) else f"{{{name}}}"

    endpoint = _PARAMETER.sub(placeholder, path)
    for parameter in parameters.values():
        arguments.add_parameter(parameter)
    body = Fields(schemas.resolved(operation.members.get("requestBody")) or {}, path="requestBody")
    if body.members and method == "GET":
        arguments.notes.append("the body of a GET cannot be sent")
    else:
        arguments.add_body(body)
    arguments.notes += operation.misspelt((RULES,))

    rules = operation.child(RULES)
    places = arguments.places | rules.child("in").members
    summary, text = (str(operation.members.get(key) or "") for key in ("summary", "description"))
    members = {
        "title": summary.strip() if text.strip() else "",
        "description": text.strip() or summary.strip(),
        "method": method,
        "endpoint": endpoint,
        "inputSchema": arguments.schema(),
    }
    own = item.child(RULES).members | rules.members | ({"in": places} if places else {})
    return {key: value for key, value in members.items() if value} | {RULES: own}
