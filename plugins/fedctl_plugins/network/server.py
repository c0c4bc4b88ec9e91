"""The gRPC server, which runs each call on a thread of its own."""

import contextlib
import functools
import queue
import threading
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


class _Threads:
    """A ThreadPoolExecutor would refuse work once the host's main thread has returned, and then hold up its exit."""

    def __init__(self) -> None:
        self._work: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._idle = threading.Semaphore(0)
        self._threads: list[threading.Thread] = []

    def submit(self, work: Callable[..., object], *arguments: Any) -> "Future[object]":
        future: Future[object] = Future()
        self._work.put(lambda: future.set_result(work(*arguments)))
        if not self._idle.acquire(blocking=False):
            self._threads.append(threading.Thread(target=self._serve, name="fedctl-site", daemon=True))
            self._threads[-1].start()
        return future

    def _serve(self) -> None:
        while work := self._work.get():
            work()
            del work
            self._idle.release()
        self._work.put(None)

    def join(self) -> None:
        self._work.put(None)
        for thread in self._threads:
            thread.join()


class Server:
    def __init__(self, service: Service, kit: Kit, address: str, liveness_timeout: float) -> None:
        self._hub = service.hub
        self._threads = _Threads()
        handlers = {
            "Attend": grpc.stream_stream_rpc_method_handler(
                functools.partial(service.attend, protocol.pulse_seconds(liveness_timeout))
            ),
            "Fetch": grpc.stream_stream_rpc_method_handler(service.fetch),
            "Upload": grpc.stream_stream_rpc_method_handler(service.upload),
        }
        options = [
            *protocol.channel_options(liveness_timeout),
            ("grpc.max_concurrent_streams", _CALLS_PER_CONNECTION),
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
        # A grace period takes a new thread, which Python 3.12 refuses to a process that is exiting.
        self._server.stop(_FAREWELL_SECONDS if farewell or threading.main_thread().is_alive() else None).wait()
        self._threads.join()
