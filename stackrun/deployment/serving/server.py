"""Bind a socket, and run uvicorn on it until a signal arrives."""

import ipaddress
import signal
import socket
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait

import uvicorn
from fastapi import FastAPI

from stackrun.errors import InputError

_SHUTDOWN_TIMEOUT_SECONDS = 30  # for pending requests, so that a stalled client cannot prevent shutdown


def bind_socket(host: str, port: int) -> socket.socket:
    if not host or not 0 <= port <= 65535:
        raise InputError("Give a host such as 127.0.0.1, and a port from 0 to 65535.")
    try:
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))  # IPv4 first
        listener = socket.create_server(address[:2], family=family)
    except (OSError, UnicodeError) as error:
        raise InputError(f"Cannot listen on {host}, port {port}: {error}. Choose another --host or --port.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each response body is delayed by 40 ms
    return listener


def format_url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def list_exposure_warnings(listener: socket.socket) -> list[str]:
    if ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
        return []
    return ["Warning: The server has no authentication, so anyone who can reach this address can use it."]


def run_until_stopped(app: FastAPI, listener: socket.socket, on_start: Callable[[], None]) -> None:
    """Run the server in a separate thread, because in a notebook the main thread already has an event loop."""
    config = uvicorn.Config(
        app, log_config=None, access_log=False, ws="none", timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_SECONDS
    )
    server = uvicorn.Server(config)

    def stop(*_: object) -> None:
        server.force_exit, server.should_exit = server.should_exit, True  # a second signal does not wait

    is_main_thread = threading.current_thread() is threading.main_thread()
    handlers = {number: signal.signal(number, stop) for number in (signal.SIGINT, signal.SIGTERM) if is_main_thread}
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(server.run, [listener])
        try:
            while not server.started and wait([future], 0.01).not_done:
                pass
            if server.started:
                on_start()
            while wait([future], 0.2).not_done:  # signals are handled between the waits
                pass
            future.result()
        finally:
            server.should_exit = True
            for number, handler in handlers.items():
                signal.signal(number, handler)
