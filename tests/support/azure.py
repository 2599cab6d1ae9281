"""Stand-ins for Azure: swtpm as the paravisor's TPM, and the metadata service on loopback."""

import contextlib
import json
import shutil
import subprocess
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

from tests.support import boots
from tests.support.manager import eventually
from tests.support.shared import unavailable
from tollhouse.attestation import azure, certificates, hcl
from tollhouse.attestation.encoding import b64u, from_b64u, sha256
from tollhouse.attestation.simulated_paravisor import claims_for, create_attestation_key, hcl_report
from tollhouse.attestation.tpm import Tpm

# Settings under which no test can reach a real TPM or metadata service.
NO_AZURE = {"tpm": "device:/nonexistent", "metadata_url": "http://127.0.0.1:1"}


class SoftwareTpm(Tpm):
    def __init__(self, folder):
        self.folder = folder
        self.tcti = f"swtpm:path={folder / 'tpm'}"
        self.log_path = folder / "boot.log"
        super().__init__(self.tcti)

    def boot(self, events):
        self.run(
            "pcrextend",
            *(f"{pcr}:sha256={sha256(measured).hex()}" for pcr, _, measured in events),
        )
        self.log_path.write_bytes(boots.encode_log(events, "sha256", "sha384"))

    def provision(self):
        """Gives it Azure's attestation key, and returns the claims that name it."""
        key = create_attestation_key(self, self.folder / "key")
        self.run("evictcontrol", "-C", "o", "-c", str(self.folder / "key"), azure.KEY_HANDLE)
        self.run("flushcontext", "--transient-object")
        self.run("nvdefine", "-C", "o", "-s", "2048", azure.REPORT_INDEX)
        return claims_for(key)

    def store(self, report):
        (self.folder / "report").write_bytes(report.ljust(2048, b"\0"))
        self.run("nvwrite", "-C", "o", "-i", str(self.folder / "report"), azure.REPORT_INDEX)


@contextlib.contextmanager
def software_tpm(events=boots.BOOT):
    if not (shutil.which("swtpm") and shutil.which("tpm2_quote")):
        unavailable("swtpm and tpm2-tools are not installed")
    with tempfile.TemporaryDirectory() as name:  # short, as a socket's path must be
        folder = Path(name)
        command = ["swtpm", "socket", "--tpm2", "--flags", "not-need-init,startup-clear"]
        command += ["--tpmstate", f"dir={folder}", "--server", f"type=unixio,path={folder}/tpm"]
        command += ["--ctrl", f"type=unixio,path={folder}/tpm.ctrl"]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
            try:
                eventually(lambda: (folder / "tpm").exists() and (folder / "tpm.ctrl").exists())
                tpm = SoftwareTpm(folder)
                tpm.boot(events)
                yield tpm
            finally:
                process.kill()


class _Metadata(BaseHTTPRequestHandler):
    def do_GET(self):
        amd = self.server.hardware
        chain = certificates.pem(amd.ask, amd.ark).decode()
        answer = {"vcekCert": certificates.pem(amd.vcek).decode(), "certificateChain": chain}
        self._answer("/metadata/THIM/amd/certification", answer)

    def do_POST(self):
        report = from_b64u(
            json.loads(self.rfile.read(int(self.headers["Content-Length"])))["report"]
        )
        assert len(report) == 1024
        self._answer("/acc/tdquote", {"quote": b64u(self.server.hardware.quote(report[128:192]))})

    def _answer(self, path, document):
        self.server.asked.append(self.path)
        if self.server.down or self.path != path or self.headers["Metadata"] != "true":
            return self.send_error(503)
        self.send_response(200)
        self.end_headers()
        return self.wfile.write(json.dumps(document).encode())

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def azure_vm(tpm, claims, hardware, **report):
    """`hardware` is an `Amd` or a `Simulator`. The result's `settings` are the provider's."""
    bound = sha256(claims) + bytes(32)
    if hasattr(hardware, "vcek"):
        tpm.store(hcl_report(hcl.SNP, hardware.report(bound, **report), claims))
    else:
        tpm.store(hcl_report(hcl.TDX, bytes(128) + bound, claims))
    with HTTPServer(("127.0.0.1", 0), _Metadata) as server:
        server.hardware, server.asked, server.down = hardware, [], False
        server.settings = {
            "report_dir": str(tpm.folder / "absent"),
            "tpm": tpm.tcti,
            "metadata_url": f"http://127.0.0.1:{server.server_port}",
        }
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.shutdown()
