"""Caddy and nginx as plain TLS proxies: no gate, no access log and no session resumption."""

import json
import os
from pathlib import Path

from cryptography.hazmat.primitives import serialization

from bench.rig import FRONT_CORE, Door, Rig, free_port, pinned, program
from tollhouse.attestation.authority import Authority
from tollhouse.attestation.leaf import Platform
from tollhouse.proxy.core.leaf import Leaf
from tollhouse.proxy.evidence.leaves import PLATFORM, LeafIssuer


def _certificate(folder: Path) -> tuple[Path, Path]:
    """A P-256 leaf and its CA, as Tollhouse sends."""
    issuer = LeafIssuer(86400, ["localhost"])
    issued = issuer.issue(Authority.create(), Platform("bench", bytes(16), "dev"), [])[PLATFORM]
    key = Leaf(issued).key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    (folder / "chain.pem").write_bytes(issued.chain_pem)
    (folder / "key.pem").write_bytes(key)
    return folder / "chain.pem", folder / "key.pem"


def caddy(rig: Rig, app_port: int) -> Door:
    folder, port = rig.subfolder(), free_port()
    chain, key = _certificate(folder)
    proxy = {
        "handler": "reverse_proxy",
        "upstreams": [{"dial": f"127.0.0.1:{app_port}"}],
        # Its default pool of 32 would make it reconnect all the time.
        "transport": {"protocol": "http", "keep_alive": {"max_idle_conns_per_host": 2048}},
    }
    server = {
        "listen": [f"127.0.0.1:{port}"],
        "protocols": ["h1"],
        "routes": [{"handle": [proxy]}],
        "tls_connection_policies": [{"protocol_min": "tls1.3"}],
        "automatic_https": {"disable": True},
    }
    tls = {
        "certificates": {"load_files": [{"certificate": str(chain), "key": str(key)}]},
        "session_tickets": {"disabled": True},
        "disable_ocsp_stapling": True,
    }
    apps = {"http": {"servers": {"front": server}}, "tls": tls}
    (folder / "caddy.json").write_text(json.dumps({"admin": {"disabled": True}, "apps": apps}))
    command = [*pinned(FRONT_CORE), program("caddy"), "run", "--config", folder / "caddy.json"]
    homes = {"XDG_CONFIG_HOME": str(folder), "XDG_DATA_HOME": str(folder)}
    return Door("Caddy", port, rig.start(command, port, env=os.environ | homes))


def nginx(rig: Rig, app_port: int) -> Door:
    port = free_port()
    chain, key = _certificate(rig.subfolder())
    servers = f"""
        upstream app {{ server 127.0.0.1:{app_port}; keepalive 2048; keepalive_requests 10000000; }}
        server {{
            listen 127.0.0.1:{port} ssl backlog=4096;
            ssl_certificate {chain}; ssl_certificate_key {key};
            ssl_protocols TLSv1.3; ssl_ecdh_curve X25519:prime256v1;
            ssl_session_tickets off; ssl_session_cache off;
            location / {{
                proxy_pass http://app; proxy_http_version 1.1; proxy_set_header Connection "";
                proxy_buffering off; proxy_request_buffering off; proxy_buffer_size 64k;
                proxy_buffers 4 64k; proxy_busy_buffers_size 128k;
            }}
        }}"""
    return Door("nginx", port, rig.nginx(port, FRONT_CORE, servers))
