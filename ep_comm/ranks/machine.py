"""Facts about the machine that a rank runs on."""

import contextlib
import ipaddress
import os
import socket
from pathlib import Path

import torch


def host_identity() -> str:
    """Equal for processes with the same boot, host name and network namespace."""
    parts = [socket.gethostname()]
    try:
        parts += [os.readlink("/proc/self/ns/net"), Path("/proc/sys/kernel/random/boot_id").read_text().strip()]
    except OSError:
        parts.append("no /proc")
    return " ".join(parts)


def reachable_name() -> str:
    """The address that leads from this host to the launcher's, if one is known, and else this host's name."""
    with contextlib.suppress(KeyError, OSError):
        family, kind, _, _, launcher = socket.getaddrinfo(os.environ["MASTER_ADDR"], 1, type=socket.SOCK_DGRAM)[0]
        # Connecting a datagram socket only looks up the route.
        with socket.socket(family, kind) as route:
            route.connect(launcher)
            if not ipaddress.ip_address(address := route.getsockname()[0]).is_loopback:
                return address
    return socket.gethostname()


def island_name() -> str:
    """Ranks with different names are never in one island."""
    return os.environ.get("EP_COMM_ISLAND", "")


def device_identity(device: torch.device) -> str:
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else host_identity()


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    fields = dict(line.split(":") for line in Path("/proc/meminfo").read_text().splitlines())
    return int(fields["MemAvailable"].split()[0]) * 1024


def shares_a_gpu() -> bool:
    return os.environ.get("NCCL_HOSTID", "").startswith("ep-comm-")


def allow_sharing_a_gpu(rank: int) -> None:
    """NCCL refuses two ranks on one GPU, unless each poses as a host of its own.

    NCCL reads these once, so they must be set before its first use in the process.
    """
    settings = {
        "NCCL_HOSTID": f"ep-comm-{socket.gethostname()}-{rank}",
        "NCCL_P2P_DISABLE": "1",
        "NCCL_SHM_DISABLE": "1",
        "NCCL_IB_DISABLE": "1",
        "NCCL_NVLS_ENABLE": "0",
        "NCCL_SOCKET_IFNAME": "lo",
    }
    for name, value in settings.items():
        os.environ.setdefault(name, value)
