"""Tools with arguments in every place, and the requests that each caller must make for them."""

import json
import re

from tests.support.manager import tool


def rest(name, method, endpoint, credits, **places):
    rules = {"price": {"credits": credits}, **({"in": places} if places else {})}
    return tool(name, 0, endpoint, **rules) | {"method": method}


TOOLS = [
    rest("list", "GET", "/jobs", 0),
    rest("create", "POST", "/jobs", 500, dry="query"),
    rest("replace", "PUT", "/jobs/{id}", 30, id="path", force="query"),
    rest("cancel", "DELETE", "/jobs/{id}", 70, id="path"),
    rest("note", "POST", "/jobs/{id}", 2, id="path"),
    rest("read", "GET", "/files/{path...}", 5, path="path"),
    rest("sum", "POST", "/sum", 6, numbers="whole_body", scale="query"),
    rest("sign_in", "POST", "/sign-in", 7, user="form"),
    rest("upload", "POST", "/uploads", 8, audio="file", fast="query"),
]

JSON = "application/json"
MULTIPART = (
    b'--B\r\nContent-Disposition: form-data; name="lang"\r\n\r\nfr\r\n'
    b'--B\r\nContent-Disposition: form-data; name="audio"; filename="a%22 b.wav"\r\n'
    b"Content-Type: audio/wav\r\n\r\n\0\xff\r\n"
    b'--B\r\nContent-Disposition: form-data; name="audio"; filename="audio"\r\n'
    b"Content-Type: application/octet-stream\r\n\r\nhi\r\n--B--\r\n"
)
AUDIO = ["data:audio/wav;name=a%22%20b.wav;base64,AP8=", "aGk="]

# A tool, its arguments and its price; then the request line, Content-Type and body.
CALLS = [
    ("list", {"tags": ["red", "a b"], "no": [], "n": None}, 0, "GET /jobs?tags=red&tags=a%20b"),
    ("create", {"dry": True, "a": [1]}, 500, "POST /jobs?dry=true", JSON, {"a": [1]}),
    ("replace", {"id": 7, "force": 1, "b": None}, 30, "PUT /jobs/7?force=1", JSON, {"b": None}),
    ("cancel", {"id": "a b"}, 70, "DELETE /jobs/a%20b"),
    ("read", {"path": "a/b c/d.txt"}, 5, "GET /files/a/b%20c/d.txt"),
    ("sum", {"numbers": [1, 2], "scale": 3}, 6, "POST /sum?scale=3", JSON, [1, 2]),
    (
        *("sign_in", {"user": "é&", "scope": ["a", 2]}, 7, "POST /sign-in"),
        *("application/x-www-form-urlencoded", b"user=%C3%A9%26&scope=a&scope=2"),
    ),
    (
        *("upload", {"audio": AUDIO, "lang": "fr", "fast": False}, 8, "POST /uploads?fast=false"),
        *("multipart/form-data; boundary=B", MULTIPART),
    ),
]

REFUSED = [
    *(("read", {"path": path}) for path in ("", "/a", "a//b", "a/../../jobs", "a/%2e", "a;b", [])),
    ("sum", {"numbers": [], "other": 1}),
    ("sign_in", {"_method": "DELETE"}),
    ("upload", {"audio": "a.wav"}),
]


def as_sent(seen):
    """In the form that CALLS has."""
    line, media, body = f"{seen.method} {seen.target}", seen.header("content-type"), seen.body
    if not (media or body):
        return (line,)
    if found := re.search("boundary=([0-9a-f]{40})$", media):
        return line, media.replace(found[1], "B"), body.replace(found[1].encode(), b"B")
    return line, media, json.loads(body) if media == JSON else body
