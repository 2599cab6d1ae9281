"""A TPM, through the programs of tpm2-tools. Every method blocks, and raises ProviderError."""

import subprocess
import tempfile
from pathlib import Path

from tollhouse.attestation.errors import ProviderError
from tollhouse.attestation.hcl import TpmQuote

COMMAND_SECONDS = 30
# Those of the boot. A running system extends PCR 10, and a quote fails if a PCR changes under it.
_PCRS = "sha256:0,1,2,3,4,5,6,7,8,9,11,12,13,14"


class Tpm:
    def __init__(self, tcti: str) -> None:
        self._tcti = tcti

    def quote(self, key: str, nonce: bytes) -> TpmQuote:
        """`key` is a handle, or the file of a saved key."""
        with tempfile.TemporaryDirectory() as folder:
            message, signature, pcrs = (Path(folder, name) for name in "msp")
            self.run(
                "quote",
                f"--key-context={key}",
                f"--qualification={nonce.hex()}",
                f"--pcr-list={_PCRS}",
                "--hash-algorithm=sha256",
                f"--message={message}",
                f"--signature={signature}",
                "--format=plain",
                f"--pcr={pcrs}",
                "--pcrs_format=values",
            )
            values = pcrs.read_bytes()
            each = tuple(values[start : start + 32] for start in range(0, len(values), 32))
            return TpmQuote(message.read_bytes(), signature.read_bytes(), each)

    def run(self, tool: str, *arguments: str) -> bytes:
        command = [f"tpm2_{tool}", f"--tcti={self._tcti}", *arguments]
        try:
            done = subprocess.run(
                command, stdin=subprocess.DEVNULL, capture_output=True, timeout=COMMAND_SECONDS
            )
        except OSError as error:
            raise ProviderError(f"{command[0]}, of tpm2-tools: {error.strerror}") from error
        except subprocess.TimeoutExpired:
            raise ProviderError(f"the TPM gave no answer in {COMMAND_SECONDS} s") from None
        if done.returncode:
            complaint = done.stderr.decode(errors="replace").strip().partition("\n")[0]
            raise ProviderError(f"{command[0]} failed: {complaint}")
        return done.stdout
