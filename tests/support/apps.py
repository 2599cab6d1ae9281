"""An operator's view of one containerised app."""

import secrets

from cryptography import x509

from tests.support.engine import BROWSE, PORT
from tests.support.manager import eventually

CONTAINERS = "/api/v1/containers"
CONFIGURE = {"method": "POST", "path": "/cgi-bin/configure"}
HEALTH = {"http": f"http://localhost:{PORT}/healthz", "interval_seconds": 0.1}


class LoadedApp:
    def __init__(self, manager, engine):
        self.manager = manager
        self.engine = engine
        self.name = f"app-{secrets.token_hex(4)}"  # tests share an engine
        self.hostname = f"{self.name}.test"

    def entry(self, image, **fields):
        common = {"name": self.name, "hostname": self.hostname, "port": PORT, "owners": ["owner"]}
        return common | {"image": image} | fields

    def request_load(self, image, **fields):
        answer = self.manager.admin("POST", CONTAINERS, self.entry(image, **fields))
        assert answer.status == 202, answer.body

    def try_load(self, image, **fields):
        """The status of this load, once it serves or has failed."""
        self.request_load(image, **fields)
        return eventually(self.outcome, 90)

    def load(self, image, **fields):
        outcome = self.try_load(image, **fields)
        assert outcome["status"] != "failed", outcome
        return self

    def outcome(self):
        status = self.status()
        latest = status.get("replacement", status)
        return latest["status"] not in ("pulling", "pending") and latest

    def status(self):
        entries = self.manager.admin("GET", "/api/v1/status").json()
        return next((entry for entry in entries if entry["name"] == self.name), None)

    def await_status(self, status):
        eventually(lambda: self.status()["status"] == status, 90)

    def unload(self):
        answer = self.manager.admin("DELETE", f"{CONTAINERS}/{self.name}")
        assert answer.json() == {"name": self.name, "status": "unloaded"}

    def freeze(self, frozen=True, **more):
        order = {"frozen": frozen, **more}
        answer = self.manager.admin("POST", f"{CONTAINERS}/{self.name}/freeze", order)
        assert answer.json() == {"name": self.name, "frozen": frozen}

    def logs(self, query="", subject="owner"):
        target = f"{CONTAINERS}/{self.name}/logs?{query}"
        return self.manager.admin("GET", target, token=self.manager.token(subject))

    def request(self, method, target, headers=()):
        return self.manager.request(method, target, headers, host=self.hostname)

    def pay(self, credits=5000, target=BROWSE):
        return self.request("GET", target, self.manager.approval(credits))

    def configure(self):
        owner = {"Authorization": f"Bearer {self.manager.token('owner')}"}
        return self.request("POST", CONFIGURE["path"], owner)

    def fees(self):
        return [fee for fee in self.manager.fees() if fee["app"] == self.name]

    def extension(self, oid):
        with self.manager.connect(self.hostname) as sock:
            leaf = x509.load_der_x509_certificate(sock.getpeercert(binary_form=True))
        found = (each.value.value for each in leaf.extensions if each.oid.dotted_string == oid)
        return next(found, None)

    # On the engine.

    @property
    def container(self):
        return self.engine.container(self.name)

    def leftovers(self):
        return self.engine.containers(self.name) + self.engine.networks(self.name)

    def run(self, script):
        return self.engine.run_in(self.name, script)

    def reachable(self, endpoints):
        """Those that accept a connection from the app. Each is tried once, all at the same time."""
        tries = (
            f"nc -w 2 {host} {port} -e true && echo {host} {port} &" for host, port in endpoints
        )
        lines = self.run(f"exec 2>/dev/null; {' '.join(tries)} wait")[1].splitlines()
        return {(host, int(port)) for host, port in map(str.split, lines)}

    def call_manager(self, action, body="", token="$PRIVASYS_CONTAINER_TOKEN", path=None):
        """What the app's own wget prints."""
        path = path or f"{CONTAINERS}/{self.name}/{action}"
        options = f"""-qO- --post-data '{body}' --header "Authorization: Bearer {token}\""""
        return self.run(f"wget {options} $PRIVASYS_MANAGER_URL{path}")[1]
