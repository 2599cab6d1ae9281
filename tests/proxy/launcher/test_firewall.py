"""The text of the firewall's rules. Nothing is sent to any address that they name."""

from types import SimpleNamespace

from tollhouse.proxy.launcher.runtimes.docker_firewall import Firewall


def test_every_clouds_metadata_address_is_dropped(tmp_path, monkeypatch):
    for program, body in (("iptables-restore", f"cat >{tmp_path}/rules"), ("iptables", "")):
        (tmp_path / program).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / program).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    Firewall("th", 9443, "helper", {}).install(None, SimpleNamespace(joins=False, image=None))
    rules = (tmp_path / "rules").read_text().partition("COMMIT")[0].splitlines()
    assert "-A TOLLHOUSE-th -d 169.254.0.0/16 -p tcp ! --dport 53 -j DROP" in rules
    assert "-A TOLLHOUSE-th -d 100.100.100.200/32 -j DROP" in rules
    assert "-A TOLLHOUSE-th -d 168.63.129.16/32 -p tcp ! --dport 53 -j DROP" in rules
