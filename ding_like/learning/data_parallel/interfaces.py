"""From an address to the network interface that has it. NCCL takes only the interface's name."""

import socket
from ipaddress import ip_address

import psutil


def interface_of(host: str) -> str | None:
    """Return the name of the interface that has `host`, or None if this machine has none, as behind a NAT."""
    try:
        addresses = [str(found[4][0]) for found in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)]
    except socket.gaierror:
        return None
    owners = {entry.address: name for name, entries in psutil.net_if_addrs().items() for entry in entries}
    # The loopback interface answers at all of 127.0.0.0/8, but lists one address.
    listed = ("127.0.0.1" if ip_address(address).is_loopback else address for address in addresses)
    return next((owners[address] for address in listed if address in owners), None)
