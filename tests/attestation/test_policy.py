import pytest

from tests.support.boots import boot_pin
from tollhouse import AsyncClient, AzurePin, Policy, PolicyError, SnpPin, TdxPin

REGISTERS = {"mrtd": "a" * 96, "rtmr1": "b" * 96, "rtmr2": "c" * 96}
FULL = Policy(
    profiles=("production", "dev"),
    image_digests=("sha256:" + "d" * 64,),
    price_lists=(),
    command=("sh", "-c", 'say "é\U0001f600"\n\x7f\x1b\\', "\n[[tdx]]"),
    volumes=("data:/data",),
    machines=("e" * 32,),
    snp_minimum_tcb={"snp": 8},
    snp_crl_required=False,
    tdx=(TdxPin(**REGISTERS), TdxPin(**REGISTERS, rtmr3="f" * 96)),
    snp=(SnpPin(measurement="1" * 96, host_data="2" * 64, vmpl=1, covers_image=True),),
    azure=(AzurePin(mrtd="3" * 96, pcr4="4" * 64),),
    boot=(boot_pin("sha256"), boot_pin("sha384", drivers=[b"ROM"])),
    ca=("5" * 64,),
    publisher="6" * 64,
)


@pytest.mark.parametrize("policy", [FULL, Policy()])
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_a_saved_policy_reads_back(tmp_path, policy, encoding, newline):
    (tmp_path / "p").write_text(policy.to_toml(), encoding=encoding, newline=newline)
    assert Policy.load(tmp_path / "p") == policy


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"version = 2", "version is 2"),
        (b"", "starts with `version = 1`"),
        (b"image_digest = []", "unknown field `image_digest`"),
        (b"allow_simulated = true", "unknown field `allow_simulated`"),
        (b'image_digests = ["latest"]', "image_digests[0]"),
        (b'tdx_statuses = ["Revoked"]', "tdx_statuses[0]"),
        (b'[[tdx]]\nmrtd = "%s"' % (b"a" * 96), "missing required field `rtmr1`"),
        (b'[[snp]]\nmeasurement = "%s"' % (b"a" * 96), "missing required field `host_data`"),
        (b'[[azure]]\npcr4 = "%s"' % (b"a" * 64), "either `mrtd` or `measurement`"),
        (b'[[boot]]\nprograms = ["%s"]\nsections = []' % (b"a" * 64), "boot[0].sections"),
        (
            b'[[boot]]\nprograms = ["%s"]\nsections = ["%s"]' % (b"a" * 64, b"a" * 96),
            "of their own",
        ),
        (b"[snp_minimum_tcb]\nucode = 1", "ucode"),
        (b"command = ", "Invalid value"),
        (b"command = " + b"[" * 5000, "nested too deeply"),
        ("version = 1".encode("utf-16"), "not UTF-8"),
        (b"#" * (2 << 20), "larger than"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_policy_names_the_file_and_field(tmp_path, content, words):
    start = b"version = 1\n" if content and not content.startswith(b"version") else b""
    (tmp_path / "policy.toml").write_bytes(start + content)
    with pytest.raises(PolicyError, match=r"policy\.toml: ") as caught:
        Policy.load(tmp_path / "policy.toml")
    assert words in str(caught.value)


@pytest.mark.parametrize(
    "policy", [Policy(tdx=(TdxPin(**REGISTERS | {"mrtd": None}),)), Policy(profiles="production")]
)
def test_a_policy_made_in_code_is_checked_too(policy):
    with pytest.raises(PolicyError, match="Expected"):
        AsyncClient("https://localhost", policy=policy)
