"""The development issuer on a loopback port, with a wallet provider beside it."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tollhouse.demo.issuer import Issuer


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        issuer = self.server.issuer
        issuer.fetched.append(self.path)
        documents = {
            "/.well-known/openid-configuration": {
                "issuer": issuer.url,
                "jwks_uri": f"{issuer.url}/jwks",
                **issuer.endpoints,
            },
            "/jwks": {"keys": issuer.jwks()["keys"] + issuer.more_keys},
            "/wallet-provider/jwks": issuer.wallet_provider.jwks(),
        }
        self.send_response(503 if issuer.down else 200)
        self.end_headers()
        self.wfile.write(json.dumps(documents[self.path]).encode())

    def log_message(self, *_):
        pass


class RunningIssuer(Issuer):
    def __init__(self):
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.issuer = self
        super().__init__(f"http://127.0.0.1:{self._server.server_port}")
        self.wallet_provider = Issuer(self.url)
        self.more_keys = []
        self.endpoints = {}
        self.fetched = []
        self.down = False
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()

    def stop(self):
        self._server.shutdown()
        self._server.server_close()
