"""The server's socket, threads and shutdown."""

import logging
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from ipaddress import ip_address
from pathlib import Path
from threading import Event, Thread, current_thread, main_thread

import torch
import uvicorn
from fastapi.middleware.trustedhost import TrustedHostMiddleware

from torchrec_ext.errors import UserError
from torchrec_ext.serving.http.app import create_app
from torchrec_ext.serving.http.export_watcher import ExportWatcher
from torchrec_ext.serving.http.metrics import Metrics
from torchrec_ext.serving.http.settings import ServerSettings

logger = logging.getLogger(__name__)

# Longer than the usual 60 s of load balancers, which would otherwise reuse a closing connection.
_KEEP_ALIVE_SECONDS = 75
_SHUTDOWN_TIMEOUT_SECONDS = 25


class Server:
    """Loads an export, then binds a socket. Connections wait until `run` is called.

    Attributes:
        url: The bound address, with the actual port if the settings have 0.
    """

    def __init__(self, export: Path, settings: ServerSettings) -> None:
        self._settings, metrics = settings, Metrics()
        self.watcher = ExportWatcher(export, _select_device(settings.device), metrics)
        # PyTorch parallelizes each batch, so a second worker would only compete for the cores.
        self._executor = ThreadPoolExecutor(1, "scorer")
        app = create_app(self.watcher, self._executor, settings, metrics)
        self._socket = _bind_socket(settings.host, settings.port)
        address, port = self._socket.getsockname()[:2]
        host = f"[{address}]" if ":" in address else address
        self.url = f"http://{host}:{port}"
        if ip_address(address).is_loopback or settings.allowed_hosts:
            # Otherwise a web page could reach loopback by rebinding its own DNS name.
            names = [host, settings.host, "localhost", "127.0.0.1", "[::1]"]
            names += settings.allowed_hosts
            app.add_middleware(TrustedHostMiddleware, allowed_hosts=names, www_redirect=False)
        config = uvicorn.Config(
            app,
            log_config=None,
            access_log=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_SECONDS,
        )
        self._uvicorn = uvicorn.Server(config)

    def run(self) -> None:
        """Serves until SIGINT, SIGTERM or `stop`, and finishes the requests in progress."""
        if current_thread() is main_thread():
            # Uvicorn raises the signal again after its shutdown, which would kill the process.
            signal.signal(signal.SIGTERM, lambda *_: self.stop())
        logger.info("Serving the export %s at %s", self.watcher.current.id, self.url)
        stop, interval = Event(), self._settings.reload_interval
        watcher_thread = Thread(target=self.watcher.watch, args=(interval, stop), name="watcher")
        if interval:
            watcher_thread.start()
        try:
            with self._socket, self._executor:
                self._uvicorn.run([self._socket])
        finally:
            stop.set()
            if interval:
                watcher_thread.join()

    def stop(self) -> None:
        """Makes `run` return. Any thread may call it."""
        self._uvicorn.should_exit = True


def _select_device(name: str) -> torch.device:
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= (count := torch.cuda.device_count()):
        raise UserError(f"--device is {name}, but PyTorch sees {count} GPUs.")
    return device


def _bind_socket(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise UserError(f"Can't bind --host {host} --port {port}: {error.strerror}") from None
    # Connections inherit this. Without it, a response's body waits 40 ms for a delayed ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
