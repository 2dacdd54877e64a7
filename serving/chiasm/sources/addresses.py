"""Decides which hosts a caller may make the server fetch from. It dials nothing."""

import ipaddress
from collections.abc import Sequence

from chiasm_engine.errors import InvalidRequestError

_FLAG = "--allowed-media-domains"
_NAT64 = ipaddress.IPv6Network("64:ff9b::/96")
_GLOBAL_UNICAST = ipaddress.IPv6Network("2000::/3")
# Older Pythons count part of this reserved block as global.
_IETF_PROTOCOLS = ipaddress.IPv4Network("192.0.0.0/24")


def is_public(text: str) -> bool:
    address = ipaddress.ip_address(text)
    if isinstance(address, ipaddress.IPv4Address):
        return address.is_global and not address.is_multicast and address not in _IETF_PROTOCOLS
    # An IPv6 address that carries an IPv4 one leads wherever that does.
    carried = address.ipv4_mapped or address.sixtofour
    if address in _NAT64:
        carried = ipaddress.IPv4Address(int(address) & 0xFFFFFFFF)
    return is_public(str(carried)) if carried else address.is_global and address in _GLOBAL_UNICAST


def _canonical(host: str) -> str:
    return host.strip("[]").rstrip(".").lower()


class HostPolicy:
    """With no list, any public host. With one, exactly the listed hosts, public or not."""

    def __init__(self, allowed: Sequence[str]) -> None:
        self._allowed = {_canonical(host) for host in allowed}

    def check_name(self, host: str) -> None:
        if self._allowed and _canonical(host) not in self._allowed:
            raise InvalidRequestError(f"the URL's host is not among those allowed ({_FLAG})")

    def check_addresses(self, host: str, addresses: Sequence[str]) -> None:
        if _canonical(host) not in self._allowed and not all(map(is_public, addresses)):
            raise InvalidRequestError(f"the URL's host is not public, and is not named in {_FLAG}")
