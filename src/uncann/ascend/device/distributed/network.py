"""Where a rank listens: on the loopback if its whole group shares one, or else where other machines can reach it."""

import ipaddress
import os
import socket
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch.distributed as dist

_LOOPBACK = "127.0.0.1"
_ADDRESS, _INTERFACES = "HCCL_IF_IP", ("HCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME")
_DISCARD_PORT = 9
_Gloo: Any = dist.ProcessGroupGloo

Tell = Callable[[str, str], list[str]]
"""Gives every rank of the group a text under a topic, and returns each rank's."""


def machine() -> str:
    """An identity that is equal for processes that share a loopback.

    Containers and cloned machines may share a host name.
    """
    try:
        boot, namespace = Path("/proc/sys/kernel/random/boot_id").read_text().strip(), os.readlink("/proc/self/ns/net")
    except OSError:
        boot = namespace = ""
    return f"{socket.gethostname()} {boot} {namespace}"


def _meeting_place(store: Any) -> str | None:
    """The host of the launcher's rendezvous."""
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store.host if isinstance(store, dist.TCPStore) else os.environ.get("MASTER_ADDR")


def _address_towards(host: str) -> str:
    """This machine's address on the route to a host, or "". Connecting a datagram socket sends nothing."""
    try:
        routes = sorted(socket.getaddrinfo(host, _DISCARD_PORT, type=socket.SOCK_DGRAM))  # IPv4 first, on every rank
    except OSError:
        return ""
    for family, kind, _, _, target in routes:
        try:
            with socket.socket(family, kind) as probe:
                probe.connect(target)
                return probe.getsockname()[0]
        except OSError:
            continue
    return ""


def _is_outward(address: str) -> bool:
    return bool(address) and not ipaddress.ip_address(address).is_loopback


def _guess(store: dist.Store, tell: Tell) -> str:
    """The address from which this rank reaches the rendezvous, or "" if it is of no use to the others."""
    place = _meeting_place(store)
    addresses = tell("route", own := _address_towards(place or socket.gethostname()))
    if _is_outward(own):
        return own
    # On the rendezvous's own machine, its name often stands for the loopback.
    if other := next(filter(_is_outward, addresses), None):
        return _address_towards(other)
    return _LOOPBACK if place and all(addresses) else ""  # all reached one server on their loopback, so they share it


def _chosen_device(guess: str) -> Any:
    if address := os.environ.get(_ADDRESS):
        try:
            return _Gloo.create_device(hostname=str(ipaddress.ip_address(address)))
        except (RuntimeError, ValueError):
            raise ValueError(f"{_ADDRESS} must be an IP address of this machine, got {address!r}") from None
    for variable in _INTERFACES:
        if names := os.environ.get(variable):
            try:
                return _Gloo.create_device(interface=names.split(",")[0] or names)
            except RuntimeError:
                known = ", ".join(name for _, name in socket.if_nameindex())
                raise ValueError(
                    f"{variable} must name an interface with an address ({known}), got {names!r}"
                ) from None
    if not guess:
        raise ValueError(f"no address was found that the others can reach: set {_ADDRESS} or {_INTERFACES[0]}")
    return _Gloo.create_device(hostname=guess)


def device(store: dist.Store, rank: int, size: int, timeout: timedelta) -> Any:
    """Gloo's network device for this rank. Every rank of the group calls this, and if one has none, all raise."""

    def tell(topic: str, text: str) -> list[str]:
        keys = [f"{topic}/{other}" for other in range(size)]
        store.set(keys[rank], f"={text}")  # some stores take an empty value for none
        store.wait(keys, timeout)
        return [store.get(key).decode()[1:] for key in keys]

    if len(set(tell("machine", machine()))) == 1:
        return _Gloo.create_device(hostname=_LOOPBACK)
    guess, chosen, fault = _guess(store, tell), None, ""
    try:
        chosen = _chosen_device(guess)
    except (RuntimeError, ValueError) as error:
        fault = f"on rank {rank} ({socket.gethostname()}), {error}"
    if fault := next(filter(None, tell("fault", fault)), ""):
        raise dist.DistBackendError(f"hccl: the group spans several machines, and {fault}")
    return chosen
