"""A real OIDC server on loopback: npm's oidc-provider. Anyone may register, and be anyone."""

import base64
import contextlib
import hashlib
import re
import secrets
import subprocess

import httpx

from tests.support.mcp_servers import node_command

DEVICE_GRANT = "urn:ietf:params:oauth:grant-type:device_code"
CALLBACK = "http://127.0.0.1/callback"  # never fetched


class Oidc:
    def __init__(self, url, http):
        self.url = url
        self.http = http

    def register(self, **metadata):
        """By default a public client. `token_seconds` sets how long its access tokens last."""
        usual = {
            "token_endpoint_auth_method": "none",
            "grant_types": ["authorization_code", "refresh_token", DEVICE_GRANT],
            "redirect_uris": [CALLBACK],
        }
        return self._post("/reg", json=usual | metadata)

    def machine(self, roles=(), **metadata):
        """The id and the secret of a client that uses client credentials. The id is its subject."""
        usual = {
            "token_endpoint_auth_method": "client_secret_basic",
            "grant_types": ["client_credentials"],
            "response_types": [],
            "roles": list(roles),
        }
        client = self.register(**usual | metadata)
        return client["client_id"], client["client_secret"]

    def sign_in(self, url, subject, roles=(), abort=False):
        """Does at an authorization or device URL what a person would. Returns where that ends."""
        person = {"subject": subject, "roles": " ".join(roles)}
        with httpx.Client(timeout=60) as browser:
            page = browser.get(url)
            for _ in range(10):
                if page.next_request:
                    if not str(page.next_request.url).startswith(self.url + "/"):
                        return str(page.next_request.url)
                    page = browser.send(page.next_request)
                elif "<form" in page.text:
                    hidden = dict(re.findall(r'name="(\w+)" value="([^"]*)"', page.text))
                    if abort and "confirm" in hidden:
                        hidden["abort"] = "yes"
                    page = browser.post(page.url.copy_with(query=None), data=hidden | person)
                else:
                    break
        assert abort or "Signed in" in page.text, page.text
        return str(page.url)

    def token(self, subject, roles=(), scope="openid pay", resource=None):
        """An access token, by the authorization code flow."""
        verifier = secrets.token_urlsafe(32)
        challenge = base64.urlsafe_b64encode(hashlib.sha256(verifier.encode()).digest())
        client = {"client_id": self.register()["client_id"], "redirect_uri": CALLBACK}
        asked = {
            "response_type": "code",
            "scope": scope,
            "code_challenge": challenge.decode().rstrip("="),
            "code_challenge_method": "S256",
            **({"resource": resource} if resource else {}),
        }
        back = self.sign_in(httpx.URL(f"{self.url}/auth", params=client | asked), subject, roles)
        assert "code=" in back, back
        grant = {"grant_type": "authorization_code", "code": httpx.URL(back).params["code"]}
        proof = {"code_verifier": verifier}
        return self._post("/token", data=client | grant | proof)["access_token"]

    def _post(self, path, **content):
        response = self.http.post(self.url + path, **content)
        assert response.is_success, response.text
        return response.json()


@contextlib.contextmanager
def running_oidc():
    command = node_command("oidc.mjs", needs="oidc-provider")
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().strip()
            assert url.startswith("http://127.0.0.1:"), "oidc-provider did not start"
            with httpx.Client(timeout=60) as http:
                yield Oidc(url, http)
        finally:
            process.kill()
