"""Opens the socket that `--listen` names."""

import ipaddress
import socket

import click


def open_listener(address: str, *, why_only_loopback: str | None) -> socket.socket:
    host, _, port = address.rpartition(":")
    try:
        ip = ipaddress.ip_address("127.0.0.1" if host in ("", "localhost") else host.strip("[]"))
        if ip.is_loopback or why_only_loopback is None:
            family = socket.AF_INET6 if ip.version == 6 else socket.AF_INET
            return socket.create_server((str(ip), int(port)), family=family)
    except OSError as error:
        raise click.ClickException(f"cannot listen on {address}: {error.strerror}") from None
    except (ValueError, OverflowError):
        pass
    why = 'it must be an IP address and a port, such as "127.0.0.1:8400"'
    if why_only_loopback:
        why = f'it must be a loopback address, such as "127.0.0.1:8400", {why_only_loopback}'
    raise click.BadParameter(why, param_hint="--listen")
