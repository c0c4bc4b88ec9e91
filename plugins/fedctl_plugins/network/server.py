"""The gRPC server, which runs each call on a thread of its own."""

import contextlib
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import grpc

from fedctl import JobError
from fedctl_plugins.network import protocol
from fedctl_plugins.network.kits import Kit
from fedctl_plugins.network.protocol import Notice
from fedctl_plugins.network.service import Service

_CALLS_PER_CONNECTION = 4
_FAREWELL_SECONDS = 3.0
_WINDOW_BYTES = 16 << 20


class _Threads:
    """A ThreadPoolExecutor would refuse work once the host's main thread has returned, and then hold up its exit."""

    def __init__(self) -> None:
        self._started: weakref.WeakSet[threading.Thread] = weakref.WeakSet()

    def submit(self, work: Callable[..., None], *arguments: Any) -> "Future[None]":
        future: Future[None] = Future()
        thread = threading.Thread(target=lambda: future.set_result(work(*arguments)), name="fedctl-site", daemon=True)
        self._started.add(thread)
        thread.start()
        return future

    def join(self) -> None:
        for thread in list(self._started):
            thread.join()


class Server:
    def __init__(self, service: Service, kit: Kit, address: str, liveness_timeout: float) -> None:
        self._hub = service.hub
        self._threads = _Threads()
        handlers = {
            "Attend": grpc.stream_stream_rpc_method_handler(service.attend),
            "Fetch": grpc.stream_stream_rpc_method_handler(service.fetch),
            "Upload": grpc.stream_stream_rpc_method_handler(service.upload),
        }
        options = [
            *protocol.channel_options(liveness_timeout),
            ("grpc.max_concurrent_streams", _CALLS_PER_CONNECTION),
            # A fixed window, where gRPC would let a site fill hundreds of MB ahead of the reader.
            ("grpc.http2.bdp_probe", 0),
            ("grpc.http2.lookahead_bytes", _WINDOW_BYTES),
            ("grpc.so_reuseport", 0),  # or two jobs on one port would each get some of the sites
        ]
        self._server = grpc.server(
            self._threads, [grpc.method_handlers_generic_handler(protocol.SERVICE, handlers)], options=options
        )
        credentials = grpc.ssl_server_credentials([(kit.key, kit.certificate)], kit.authority, require_client_auth=True)
        self.port = 0
        with contextlib.suppress(RuntimeError):
            self.port = self._server.add_secure_port(address, credentials)
        if not self.port:
            raise JobError(f"cannot listen on {address}: it is in use, or not an address of this machine")
        self._server.start()

    def stop(self, farewell: Notice | None) -> None:
        """Without a farewell, the sites wait for the server to come back."""
        self._hub.close(farewell, _FAREWELL_SECONDS if farewell else 0)
        self._server.stop(_FAREWELL_SECONDS if farewell else None).wait()
        self._threads.join()
