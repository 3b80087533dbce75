"""Tells the internet's addresses from those of this host, its networks and its cloud."""

from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

import psutil

_IPV6_INTERNET = ip_network("2000::/3")
_NAT64 = ip_network("64:ff9b::/96")
# Python takes these for global: one is a metadata service, and the others are in some releases.
_NOT_PUBLIC = [ip_network("168.63.129.16/32"), ip_network("192.0.0.0/24")]


def is_public(text: str) -> bool:
    """`text` is the address to which a socket is about to connect."""
    try:
        address = ip_address(text)
    except ValueError:  # The system would read a form such as 0177.1 in its own way.
        return False
    if isinstance(address, IPv6Address):
        address = _ipv4_within(address) or address
    if isinstance(address, IPv6Address) and (address not in _IPV6_INTERNET or address.teredo):
        return False
    is_excepted = any(address in network for network in _NOT_PUBLIC)
    if not address.is_global or address.is_multicast or is_excepted:
        return False
    return str(address) not in _addresses_of_this_host()


def _ipv4_within(address: IPv6Address) -> IPv4Address | None:
    if address in _NAT64:
        return IPv4Address(address.packed[-4:])
    return address.ipv4_mapped or address.sixtofour


def _addresses_of_this_host() -> set[str]:
    return {entry.address for entries in psutil.net_if_addrs().values() for entry in entries}
