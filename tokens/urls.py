"""Which URLs an issuer may have. Workers need this, and not the means to fetch from one."""

import ipaddress
from urllib.parse import urlsplit


def url_problem(url: str, *, development: bool = False) -> str | None:
    """Why an issuer may not be reached at `url`: whoever alters its answers can forge payers."""
    try:
        parts = urlsplit(url)
        host = parts.hostname
    except ValueError:
        host = None
    if not host or parts.scheme not in ("http", "https"):
        return f'must be a URL such as "https://id.example", not "{url}"'
    if parts.scheme == "http" and not development and not _is_loopback(host):
        return "must use https, unless it is on loopback"
    return None


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
