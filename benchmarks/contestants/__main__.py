"""`python -m contestants MODULE.FUNCTION URL SIZE` runs one contestant and prints its figures."""

import asyncio
import importlib
import inspect
import json
import resource
import socket
import sys
from typing import Any
from urllib.parse import urlsplit

from work import Job


def restrict_network(stub_address: tuple[Any, Any]) -> list[Any]:
    """Allow only `stub_address`. Return a list of rejections, as a library may catch the error."""
    rejected_addresses: list[Any] = []

    def check_address(address: Any) -> None:
        if tuple(address[:2]) != stub_address:
            rejected_addresses.append(address)
            raise OSError(f"The benchmark reaches only its stub, not {address}.")

    # An audit hook also runs for unrelated events, which slows some peers.
    def connect(self: socket.socket, address: Any, original: Any = socket.socket.connect) -> None:
        check_address(address)
        original(self, address)

    def getaddrinfo(
        host: Any, port: Any, *args: Any, original: Any = socket.getaddrinfo, **kwargs: Any
    ) -> Any:
        check_address((host.decode() if isinstance(host, bytes) else host, port))
        return original(host, port, *args, **kwargs)

    socket.socket.connect = connect  # type: ignore[assignment, method-assign]
    socket.getaddrinfo = getaddrinfo
    return rejected_addresses


def main(entry: str, url: str, size: str) -> None:
    rejected_addresses = restrict_network((urlsplit(url).hostname, urlsplit(url).port))
    module, name = entry.split(".")
    figures = getattr(importlib.import_module(f"contestants.{module}"), name)(Job(url, int(size)))
    if inspect.iscoroutine(figures):
        figures = asyncio.run(figures)
    if rejected_addresses:
        raise SystemExit(f"{entry} tried to connect to other addresses: {rejected_addresses}")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(json.dumps(figures | {"memory": peak * (1 if sys.platform == "darwin" else 1024) / 1e6}))


if __name__ == "__main__":
    main(*sys.argv[1:])
