"""Small manifests, written in one line."""

from tollhouse.manifest.document import read_document


def tool(endpoint, credits=None, auth=None, name=None, **more):
    rules = {"price": None if credits is None else {"credits": credits}, "auth": auth}
    rules = {key: rule for key, rule in rules.items() if rule is not None}
    return {"name": name or endpoint, "endpoint": endpoint, "x-privasys": rules, **more}


def manifest_of(*tools, **top):
    return read_document({"tools": list(tools), **top})
