"""The sections of the config file, with their defaults."""

from ipaddress import IPv4Network
from typing import Annotated

from msgspec import Meta, Struct

from tollhouse.attestation.providers import METADATA_URL, REPORT_FOLDER, TPM
from tollhouse.tokens.rules import Rules
from tollhouse.wire.sizes import KIB, MIB

Seconds = Annotated[float, Meta(gt=0, le=30 * 86400)]
Count = Annotated[int, Meta(ge=1, le=2**53 - 1)]
Text = Annotated[str, Meta(min_length=1)]


class Section(Struct, frozen=True, forbid_unknown_fields=True):
    pass


class Tls(Section, frozen=True):
    ca_cert: Text | None = None
    ca_key: Text | None = None
    # Further host names and addresses of the management API.
    names: tuple[Annotated[str, Meta(pattern=r"^[a-z0-9.:-]{1,253}\Z")], ...] = ()
    leaf_seconds: Annotated[float, Meta(ge=2, le=86400)] = 86400


class Attestation(Section, frozen=True):
    collateral: tuple[Text, ...] = ()  # files, or the URL of one service
    report_dir: Text = REPORT_FOLDER
    tpm: Text = TPM  # as tpm2-tools' --tcti takes it
    metadata_url: Annotated[str, Meta(pattern=r"^https?://[!-~]+\Z")] = METADATA_URL
    boot_log: Text | None = None  # by default, where the kernel has it for this kind of evidence
    simulated_vtpm: bool = False
    simulated_quote_seconds: Annotated[float, Meta(ge=0, le=60)] = 0


class Auth(Rules, frozen=True):
    wallet_provider: Text | None = None  # the URL of its JWKS


class Fees(Section, frozen=True):
    capacity: Count = 1_000_000
    prepaid: bool = False  # refuse priced calls until a ledger has sent balances
    top_up_url: Annotated[str, Meta(pattern=r"^https?://[!-~]{1,2000}\Z")] | None = None


class Cors(Section, frozen=True):
    origins: tuple[Text, ...] = ()


class Log(Section, frozen=True):
    requests: bool = True


class Containers(Section, frozen=True):
    subnet: Text = "10.207.0.0/16"  # app networks are cut from it; the listener refuses it all
    manager_port: Annotated[int, Meta(ge=1, le=65535)] = 9443  # for an app's own two routes
    firewall: bool = True
    start_seconds: Seconds = 300
    stop_seconds: Annotated[int, Meta(ge=0, le=3600)] = 10
    engine_seconds: Seconds = 60
    pull_stall_seconds: Seconds = 300
    processes: Count = 4096

    def __post_init__(self) -> None:
        if IPv4Network(self.subnet).prefixlen > 26:
            raise ValueError("`subnet` must be a /26 or larger")


class Limits(Section, frozen=True):
    handshake_seconds: Seconds = 10
    head_seconds: Seconds = 10
    head_bytes: Count = 32 * KIB
    head_fields: Count = 100
    idle_seconds: Seconds = 75
    connect_seconds: Seconds = 5
    first_byte_seconds: Seconds = 15 * 60  # a model may think for minutes before it answers
    stall_seconds: Seconds = 5 * 60
    drain_seconds: Seconds = 25  # inside the 30 s that most supervisors allow after SIGTERM
    replace_seconds: Seconds = 15 * 60  # a reprice must not cut a call that may take this long
    body_bytes: Count = 1024 * MIB
    wasm_body_bytes: Annotated[int, Meta(ge=1, le=64 * MIB)] = 8 * MIB  # it is held in memory
    mcp_body_bytes: Annotated[int, Meta(ge=1, le=64 * MIB)] = 4 * MIB  # likewise
    mcp_result_bytes: Annotated[int, Meta(ge=1, le=64 * MIB)] = 8 * MIB  # likewise
    mcp_progress_seconds: Seconds = 5  # of silence; some hosts give up after 10
    mcp_sessions: Count = 1000
    mcp_idle_seconds: Seconds = 900  # the Python SDK's server ends a session after 1800
    when_body_bytes: Annotated[int, Meta(ge=1, le=64 * MIB)] = 4 * MIB  # held in memory
    management_body_bytes: Count = 96 * MIB  # a 64 MiB Wasm component in base64
    label_bytes: Count = MIB
    label_depth: Annotated[int, Meta(ge=1, le=256)] = 64
    connections: Count = 10_000
    buffered_bytes: Count = 384 * MIB
    wasm_concurrency: Annotated[int, Meta(ge=1, le=256)] = 4
    cached_tokens: Count = 20_000
    sealed_sessions: Count = 100_000
    sealed_idle_seconds: Seconds = 900
    stored_answer_bytes: Count = MIB
    stored_answer_seconds: Seconds = 86400
    stored_bytes: Count = 1024 * MIB
    stored_keys: Count = 10_000_000
