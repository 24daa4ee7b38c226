"""Listens for the other nodes, finds node 0, and names the interface that leads there."""

import asyncio
import contextlib
import fcntl
import ipaddress
import socket
import struct
import sys
import time
from collections.abc import Callable
from pathlib import Path

from workload.contract.placement import Placement
from workload.contract.record import RunError
from workload.contract.units import format_duration
from workload.runtime.link import MAX_PACKET_BYTES, Link

_ATTEMPT_SECONDS = 5
_REMINDER_SECONDS = 30
# A name can lag its pod by 30 s.
_DNS_SECONDS = 40
_SIOCGIFADDR = 0x8915


def listen(placement: Placement, port: int) -> socket.socket:
    """A run that stays on this machine is not offered to the network."""
    try:
        if placement.host in ("localhost", "127.0.0.1"):
            return socket.create_server(("127.0.0.1", port), backlog=socket.SOMAXCONN)
        if socket.has_dualstack_ipv6():
            return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True, backlog=4096)
        return socket.create_server(("", port), backlog=4096)
    except OSError as error:
        raise RunError(
            "PortUnavailable",
            f"Node 0 cannot listen on port {port}: {str(error.strerror).partition(' (')[0]}.",
            "Give every node another port in COORDINATOR_ADDRESS, and check that only one has NODE_RANK=0.",
        ) from None


async def connect(host: str, port: int, seconds: float, say: Callable[[str], None]) -> Link:
    """Tries until the deadline: in a cluster the name and the listener both appear some time after the pod."""
    began = time.monotonic()
    next_reminder, pause = began + _ATTEMPT_SECONDS, 0.02
    while True:
        try:
            async with asyncio.timeout(_ATTEMPT_SECONDS):
                return Link(*await asyncio.open_connection(host, port, limit=MAX_PACKET_BYTES))
        except socket.gaierror:
            obstacle = f"the name {host} does not resolve"
        except TimeoutError:
            obstacle = f"{host}:{port} does not answer"
        except OSError as error:
            refused = isinstance(error, ConnectionRefusedError) or error.errno is None
            obstacle = f"nothing listens at {host}:{port}" if refused else f"{host}:{port} is unreachable"
        if time.monotonic() - began >= seconds:
            raise RunError(
                "RendezvousTimeout",
                f"Waited {format_duration(seconds)} for node 0, and {obstacle}.",
                "Check that node 0 runs and that COORDINATOR_ADDRESS names it, or raise --start-timeout.",
            )
        if time.monotonic() >= next_reminder:
            say(f"Waiting for node 0: {obstacle}")
            next_reminder += _REMINDER_SECONDS
        await asyncio.sleep(pause)
        pause = min(pause * 1.5, 1)


async def check_resolves(host: str) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_DNS_SECONDS):
            while True:
                with contextlib.suppress(socket.gaierror):
                    await asyncio.get_running_loop().getaddrinfo(host, None)
                    return
                await asyncio.sleep(1)
    advice = "Nodes find each other by such names. Check the cluster's DNS, and any NetworkPolicy."
    raise RunError("DnsFailed", f"The name {host} did not resolve in {_DNS_SECONDS} s.", advice)


def interface_with(ip: str) -> str | None:
    """Left alone, gloo takes the address of the host's name, which is often a loopback one or none at all."""
    address = ipaddress.ip_address(ip.partition("%")[0])
    if sys.platform != "linux":
        return "lo0" if address.is_loopback else None
    if address.is_loopback:
        return "lo"
    if address.version == 6:
        rows = (line.split() for line in Path("/proc/net/if_inet6").read_text().splitlines())
        return next((row[-1] for row in rows if row[0] == address.packed.hex()), None)
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as asker:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):
                if fcntl.ioctl(asker, _SIOCGIFADDR, struct.pack("256s", name.encode()))[20:24] == address.packed:
                    return name
    return None
