"""A real server on a free loopback port, in a thread of this process."""

import time
from contextlib import contextmanager
from threading import Thread

import httpx

from torchrec_ext.serving.http.server import Server
from torchrec_ext.serving.http.settings import ServerSettings

TIMEOUT = 60


@contextmanager
def run_server(export, **settings):
    """Yields a thread-safe client, whose ``server`` attribute is the server."""
    server = Server(export, ServerSettings(port=0, **settings))
    thread = Thread(target=server.run)
    thread.start()
    try:
        # The server has no TLS, and loading the certificate authorities is slow.
        options = {"timeout": TIMEOUT, "trust_env": False, "verify": False}
        with httpx.Client(base_url=server.url, **options) as client:
            client.server = server
            yield client
    finally:
        server.stop()
        thread.join(TIMEOUT)
        assert not thread.is_alive()


def wait_until(predicate):
    deadline = time.monotonic() + TIMEOUT
    while not predicate():
        assert time.monotonic() < deadline, f"timed out after {TIMEOUT} s"
        time.sleep(0.02)
