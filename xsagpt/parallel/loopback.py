"""Helping gloo to find the other nodes.

gloo tells them to connect to whatever address this node's name resolves to. Debian and Ubuntu put
127.0.1.1 for it in /etc/hosts. NCCL goes by interfaces, and does not have the problem.
"""

import os
import socket
from contextlib import suppress
from pathlib import Path

from xsagpt.system.console import notice

ROUTES = Path("/proc/net/route")
LOOPBACK_REMEDY = (
    "On each node, set GLOO_SOCKET_IFNAME to the interface that reaches the others; "
    "`ip -brief address` lists them."
)


def default_interface() -> str | None:
    with suppress(OSError):
        for route in ROUTES.read_text().splitlines():
            interface, destination, *_ = route.split()
            if destination == "00000000":
                return interface
    return None


def avoid_loopback() -> None:
    env = os.environ
    one_node = env.get("LOCAL_WORLD_SIZE") == env["WORLD_SIZE"]
    one_machine = env.get("MASTER_ADDR", "").startswith(("127.", "localhost", "::1"))
    if one_node or one_machine or "GLOO_SOCKET_IFNAME" in env:
        return
    name = socket.gethostname()
    with suppress(OSError):  # with a name that does not resolve, gloo also takes the loopback
        if not socket.gethostbyname(name).startswith("127."):
            return
    problem = f"the host name {name} resolves to no address that other nodes can reach"
    if interface := default_interface():
        env["GLOO_SOCKET_IFNAME"] = interface
        message = f"{problem}, so gloo uses {interface}. GLOO_SOCKET_IFNAME chooses another."
    else:
        message = f"{problem}. {LOOPBACK_REMEDY}"
    if env.get("LOCAL_RANK", "0") == "0":
        notice(message, every_rank=True)
