"""Joins a Ray cluster, or starts a private Ray that stays on this machine."""

import contextlib
import ipaddress
import logging
import os
import signal
import socket
import threading
from collections.abc import Iterator, Mapping
from types import ModuleType
from unittest import mock
from urllib.parse import urlsplit

from symrl.errors import InvalidInputError, UsageError
from symrl.utils import checks

_QUIET: dict[str, object] = {"logging_level": logging.ERROR, "log_to_driver": False}
_OBJECT_STORE_BYTES = 256 * 2**20  # Ray would take 30% of the memory; what overflows goes to disk
_PATIENCE_SECONDS = 5
_LOCAL_ENVIRONMENT = {
    # Despite its name, this switch works on Linux too. Off, Ray's processes listen on loopback
    # alone, and do not find their address by a route to a public DNS server.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    # Under `uv run`, each worker would download and install the project anew.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}


def imported(name: str = "ray") -> ModuleType:
    """Ray reads some of its settings only as it is first imported."""
    with environment(_LOCAL_ENVIRONMENT if _address() is None else {}):
        return checks.optional_module(name, extra="ray")


def _address() -> str | None:
    address = os.environ.get("RAY_ADDRESS", "").strip()
    return None if address in ("", "local") else address


def connect() -> ModuleType:
    """The `ray` module, connected.

    A Ray that this process already uses stays as it is. Otherwise this joins the cluster at
    `RAY_ADDRESS`, or without one starts a Ray that ends with this process.
    """
    ray, address = imported(), _address()
    if not ray.is_initialized():
        # Ray would replace the handler by one that exits with status 15.
        with _restoring(signal.SIGTERM):
            if address is None:
                _start(ray)
            else:
                _join(ray, address)
    return ray


@contextlib.contextmanager
def environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Sets environment variables for a while, as Ray takes many of its options in no other way."""
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def _start(ray: ModuleType) -> None:
    with (
        _delaying_ctrl_c(),
        environment(_LOCAL_ENVIRONMENT),
        _on_loopback(),
        _without_api_server(),
        _replacing({"ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV": False}),
    ):
        ray.init(
            address="local",  # no address would mean the cluster that was last started here
            include_dashboard=False,
            object_store_memory=_OBJECT_STORE_BYTES,
            resources={"TPU": 0},  # Ray describes a TPU by asking the cloud's metadata service
            **_QUIET,
        )
    if not all(
        ipaddress.ip_address(node["NodeManagerAddress"]).is_loopback for node in ray.nodes()
    ):
        ray.shutdown()
        raise _not_private("listen on loopback alone")


def _join(ray: ModuleType, address: str) -> None:
    host = None if address == "auto" else _reachable_host(address)
    is_local = host in ("localhost", "127.0.0.1", "::1")
    try:
        # Ray would swap a loopback address for the machine's outer one, where nobody may listen.
        with _on_loopback() if is_local else contextlib.nullcontext():
            ray.init(address=address, **_QUIET)
    except (OSError, RuntimeError, ValueError, ImportError) as error:
        ray.shutdown()
        raise _cannot_join(address, error) from error


def _reachable_host(address: str) -> str:
    """Knocks once, because Ray tries a dead address for minutes."""
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if not (host and port):
        raise InvalidInputError(f"The Ray address must be HOST:PORT or auto, got {address!r}.")
    try:
        socket.create_connection((host, port), _PATIENCE_SECONDS).close()
    except (OSError, UnicodeError) as error:
        raise _cannot_join(address, error) from None
    return host


def _cannot_join(address: str, error: Exception) -> UsageError:
    return UsageError(
        f"Cannot join the Ray cluster at {address}: {str(error).rstrip('.')}. Check that it "
        "runs, or give no address (RAY_ADDRESS, --ray-address) to use this machine alone."
    )


def _not_private(promise: str) -> UsageError:
    return UsageError(
        f"symrl cannot make this release of Ray {promise}. Start one yourself with `ray start "
        "--head`, and give its address (RAY_ADDRESS, --ray-address)."
    )


@contextlib.contextmanager
def _replacing(values: Mapping[str, object]) -> Iterator[bool]:
    """Replaces those private names that this Ray has. Yields whether it has any."""
    with contextlib.ExitStack() as stack:
        found = False
        for name, value in values.items():
            with contextlib.suppress(AttributeError, ImportError):
                stack.enter_context(mock.patch(f"ray._private.{name}", value))
                found = True
        yield found


def _on_loopback() -> contextlib.AbstractContextManager[bool]:
    """The loopback switch, for a process that had imported Ray without it."""
    return _replacing({"ray_constants.ENABLE_RAY_CLUSTER": False})


@contextlib.contextmanager
def _without_api_server() -> Iterator[None]:
    """With the dashboard and usage reports off, this server has one job left: it asks three
    clouds' metadata services where it runs. Ray has no option for it; either name leaves it out.
    """
    names = "services.start_api_server", "node.Node.start_api_server"
    with _replacing(dict.fromkeys(names, lambda *args, **kwargs: ("", None))) as is_left_out:
        if not is_left_out:
            raise _not_private("keep from contacting other hosts")
        yield


@contextlib.contextmanager
def _delaying_ctrl_c() -> Iterator[None]:
    """Ray cannot shut down a node that has half started, whose agents would outlive us."""
    received = []
    with _restoring(signal.SIGINT) as can_handle:
        if can_handle:
            signal.signal(signal.SIGINT, lambda number, frame: received.append(number))
        yield
    if received:
        signal.raise_signal(signal.SIGINT)


@contextlib.contextmanager
def _restoring(number: int) -> Iterator[bool]:
    """Puts a signal's handler back afterwards. Yields whether this thread can do that."""
    handler = signal.getsignal(number)
    can_handle = handler is not None and threading.current_thread() is threading.main_thread()
    try:
        yield can_handle
    finally:
        if can_handle:
            signal.signal(number, handler)
