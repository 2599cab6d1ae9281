"""Turns a component's functions and annotations into the manifest that the gate enforces."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from tollhouse.manifest.document import read_document
from tollhouse.manifest.errors import ManifestError, quoted
from tollhouse.manifest.fields import Fields, parse_json
from tollhouse.manifest.model import Manifest
from tollhouse.manifest.rules import ACCESS_RULES, read_access, read_price
from tollhouse.manifest.wit.types import Function, Parameter, object_schema

DEFAULT = "__default__"
CONFIG_API = "config-api"
SCHEMA = "schema"


def rpc_path(app: str, function: str) -> str:
    return f"/rpc/{app}/{function}"


def is_rule(key: str) -> bool:
    return key == CONFIG_API or key.startswith(("auth:", "price:"))


def described_keys(functions: Sequence[Function]) -> set[str]:
    """Each function, interface and parameter that may have a description."""
    keys = set()
    for function in functions:
        name = function["name"]
        keys |= {
            name,
            name.rpartition("/")[0],
            *(f"{name}.{p['name']}" for p in function["params"]),
        }
    return keys


class Annotations:
    """The flat map of a `package-docs` section, checked against the functions that it describes."""

    def __init__(
        self,
        docs: Mapping[str, str],
        functions: Sequence[Function],
        places: Mapping[str, str] | None = None,
    ) -> None:
        """`places` gives the file and line of each key, where the source is at hand."""
        self._docs = docs
        self._places = places or {}
        self._functions = [self._described(function) for function in functions]
        self._check_keys()

    def manifest(self, app: str) -> Manifest:
        ignored: list[str] = []
        prices = {key: self._price(key, ignored) for key in self._docs if key.startswith("price:")}
        for key, rule in self._docs.items():
            if key.startswith("auth:") and not _is_access_rule(rule):
                raise self._error(key, f"an access rule is {ACCESS_RULES}, not {quoted(rule)}")
        tools = [self._tool(app, function, prices, ignored) for function in self._functions]
        manifest = read_document({"tools": tools})
        if unreachable := [tool.name for tool in manifest.tools if not tool.endpoint]:
            raise self._error(unreachable[0], "the function's name cannot be part of a path")
        if manifest.ignored:
            raise ManifestError(manifest.ignored[0])
        return replace(manifest, ignored=tuple(ignored))

    def schema(self, manifest: Manifest, app: str, hostname: str | None) -> dict[str, Any]:
        """What `GET /rpc/{app}/schema` says, with the prices that `manifest` enforces."""
        groups: dict[str, list[dict[str, Any]]] = {}
        for function, tool in zip(self._functions, manifest.tools, strict=True):
            interface, _, name = function["name"].rpartition("/")
            entry = {**function, "name": name, **self._description(function["name"])}
            if tool.price:
                entry["price"] = tool.price.document()
            groups.setdefault(interface, []).append(entry)
        lists = {
            "functions": groups.pop("", []),
            "interfaces": [
                {"name": name, "functions": functions, **self._description(name)}
                for name, functions in groups.items()
            ],
        }
        present = {key: entries for key, entries in lists.items() if entries}
        return {"name": app, "hostname": hostname or app, **present, "mcp_enabled": True}

    def _tool(
        self, app: str, function: Function, prices: Mapping[str, object], ignored: list[str]
    ) -> dict[str, Any]:
        name = function["name"]
        configures = self._docs.get(CONFIG_API) == name
        price_key = self._applying("price", name)
        if price_key in prices:
            self._check_sponsor(price_key, function)
        if configures and prices.get(f"price:{name}"):
            ignored.append(f"{self._place(price_key)}: configuring an app is always free")
        rules = {
            "auth": "owner" if configures else self._docs.get(self._applying("auth", name)),
            "price": None if configures else prices.get(price_key),
        }
        return {
            "name": name,
            "endpoint": rpc_path(app, name),
            "role": "config" if configures else None,
            "inputSchema": object_schema(function["params"]),
            "x-privasys": rules,
            **self._description(name),
        }

    def _applying(self, kind: str, function: str) -> str:
        """A function's own rule, even a price of 0, beats the default."""
        own = f"{kind}:{function}"
        return own if own in self._docs else f"{kind}:{DEFAULT}"

    def _rule(self, key: str) -> Fields:
        try:
            rule = parse_json(self._docs[key])
        except (ValueError, ManifestError) as error:
            raise self._error(key, f"the price is not JSON: {error}") from None
        return Fields(rule, f"{self._place(key)}: ", "price")

    def _price(self, key: str, ignored: list[str]) -> dict[str, Any] | None:
        rule = self._rule(key)
        price = read_price(rule, ignored)
        if not price and "credits" not in rule.members:
            rule.refuse("credits", "a whole number")
        if rule.text("payer") not in ("", "caller", "sponsor"):
            rule.refuse("payer", '"caller" or "sponsor"')
        if set(rule.texts("free_for")) - {"wallet"}:
            rule.refuse("free_for", '["wallet"]')
        if rule.text("payer") == "sponsor" and not rule.text("sponsor_from"):
            rule.refuse("sponsor_from", "the name of a string parameter")
        return price.document() if price else None

    def _check_sponsor(self, key: str, function: Function) -> None:
        sponsor = self._rule(key).text("sponsor_from")
        strings = [p["name"] for p in function["params"] if p["type"]["kind"] == "string"]
        if sponsor and sponsor not in strings:
            name = quoted(function["name"])
            raise self._error(key, f"`sponsor_from` must name a string parameter of {name}")

    def _check_keys(self) -> None:
        names = {function["name"] for function in self._functions}
        known = {CONFIG_API, *described_keys(self._functions)}
        known |= {f"{kind}:{name}" for kind in ("auth", "price") for name in (*names, DEFAULT)}
        for key, value in self._docs.items():
            if key not in known or (key == CONFIG_API and value not in names):
                raise self._error(key, "the component exports no such function that can be called")
        for name in names:
            if name.lower() in (SCHEMA, CONFIG_API):
                raise self._error(name, f"the name {quoted(name)} is reserved; rename the function")

    def _described(self, function: Function) -> Function:
        params: list[Parameter] = []
        for parameter in function["params"]:
            text = self._docs.get(f"{function['name']}.{parameter['name']}")
            params.append({**parameter, "description": text} if text else parameter)
        return {**function, "params": params}

    def _description(self, key: str) -> dict[str, str]:
        return {"description": self._docs[key]} if self._docs.get(key) else {}

    def _place(self, key: str) -> str:
        return self._places.get(key) or f"annotation {quoted(key)}"

    def _error(self, key: str, complaint: str) -> ManifestError:
        return ManifestError(f"{self._place(key)}: {complaint}")


def _is_access_rule(rule: str) -> bool:
    try:
        read_access(rule)
    except ValueError:
        return False
    return bool(rule.strip())
