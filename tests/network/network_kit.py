"""Sites on threads, which cost no process each, a relay that can cut a link, and a site worked by hand."""

import contextlib
import math
import shutil
import socket
import threading
import time
from concurrent.futures import Future
from pathlib import Path

import torch

import fedctl
from deployment import Deployment
from fedctl_plugins.network import protocol
from fedctl_plugins.network.copies import site_plan
from fedctl_plugins.network.kits import Kit
from fedctl_plugins.network.link import open_channel
from fedctl_plugins.network.site import Site
from fedctl_plugins.network.states import States

MB = 1 << 20


def counting_job(workflow="fedavg", rounds=3, sites=2, size=1, **sections):
    workflow = workflow if isinstance(workflow, dict) else {"type": workflow}
    return {
        "workflow": {"num_rounds": rounds, **workflow},
        "clients": {"count": sites},
        "model": {"type": "parts:Vector", "size": size},
        "trainer": "parts:Count",
        **sections,
    }


def in_background(work):
    future = Future()

    def run():
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


class Testbed(Deployment):
    """Adds a server and sites inside the test's own process. They still talk over TLS.

    They share torch's generator too, so a job with a random initial model needs `workers=1`.
    """

    __test__ = False

    def __init__(self, spec, folder=".", **options):
        Path(folder).mkdir(exist_ok=True)
        shutil.copy(Path(__file__).with_name("network_parts.py"), Path(folder) / "parts.py")
        super().__init__(spec, folder, **{"join_timeout": 120, "workers": 0, **options})
        self._exits, self._plans = contextlib.ExitStack(), {}

    def __exit__(self, *_):
        super().__exit__()
        self._exits.close()

    def simulated(self, **settings):
        settings = {"executor": {"type": "local", "workers": 0}, "plugins": [], **settings}
        return fedctl.run(self.job, set=settings)

    def serve(self, plugins=()):
        engine = self._exits.enter_context(fedctl.Engine(root=self.folder / "runs", trusted=True, plugins=plugins))
        job = engine.submit(self.job)
        self._exits.callback(job.cancel)
        self.output = job.path
        return job

    def join(self, name, settings=None):
        """A future for the site's end, with its `site` and the lines of its `log`."""
        kit = Kit(self.kits / name, for_server=False)
        if (key := settings and (name, repr(settings))) not in self._plans:  # 200 sites would spend seconds on planning
            self._plans[key] = self._exits.enter_context(contextlib.closing(site_plan(self.job, settings or {}, name)))
        plan, states = self._plans[key], States(kit.folder / "state")
        site = Site(plan, kit, states, torch.device("cpu"), 120, (log := []).append)

        def run():
            with contextlib.closing(states):
                site.run()

        future = in_background(run)
        future.site, future.log = site, log
        self._exits.callback(site.link.close)
        return future

    def finish(self, job=None, sites=None):
        """Serve the job to every site, or wait for those given, and see that all end well."""
        job = job or self.serve()
        sites = [self.join(name) for name in self.names] if sites is None else sites
        result = job.result(240)
        for site in sites:
            site.result(60)
        return result

    def relay(self, **options):
        return self._exits.enter_context(Relay(self.address, **options))

    def impostor(self, name, kit=None):
        impostor = Impostor(self, name, kit or Kit(self.kits / name, for_server=False))
        self._exits.callback(impostor.channel.close)
        return impostor


class Impostor:
    """Makes a site's calls by hand."""

    def __init__(self, testbed, name, kit):
        self.channel = open_channel(kit, testbed.address, 10)
        self.hello = protocol.Hello(protocol=protocol.VERSION, site=name)

    def attend(self, message=None):
        self._attending = self.channel.unary_stream("/fedctl.Sites/Attend")(message or self.hello.encode())
        self.notice = protocol.Notice.model_validate_json(next(self._attending))
        if self.notice.kind == "briefed" and message is None:
            self.hello.briefing = self.notice.briefing.key
            return self.attend()
        return self.notice

    def fetch(self, session=None):
        metadata = [(protocol.SESSION, session or self.notice.session)]
        messages = self.channel.unary_stream("/fedctl.Sites/Fetch")(b'{"fixed": null}', metadata=metadata, timeout=60)
        return protocol.TaskHeader.model_validate_json(next(iter(list(messages))))

    def upload(self, ticket, messages):
        metadata = [(protocol.SESSION, self.notice.session), (protocol.TICKET, ticket)]
        *_, verdict = self.channel.stream_stream("/fedctl.Sites/Upload")(iter(messages), metadata=metadata, timeout=60)
        return verdict.decode()


class Relay:
    """Passes a site's connections on to the server, and counts the bytes that go "up" and "down".

    `faults` are (direction, bytes, action): once that many have passed, the action is called and the link is cut.
    `rate` is in bytes a second; what waits for it fills the sockets' buffers, as it does at a proxy.
    """

    def __init__(self, server, faults=(), rate=math.inf):
        self._rate = rate
        self._server, self.faults = ("127.0.0.1", int(server.rpartition(":")[2])), list(faults)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.settings = {"executor.address": f"127.0.0.1:{self._listener.getsockname()[1]}"}
        self.passed = {"up": 0, "down": 0}

    def __enter__(self):
        in_background(self._accept)
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        while True:
            near, _ = self._listener.accept()
            in_background(lambda near=near: self._connect(near))

    def _connect(self, near):
        with near, socket.create_connection(self._server) as far:
            down = in_background(lambda: self._pump(far, near, "down"))
            self._pump(near, far, "up")
            down.result()

    def _pump(self, source, target, direction):
        target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                target.sendall(data)
                self.passed[direction] += len(data)
                time.sleep(len(data) / self._rate)
                if self.faults and self.faults[0][0] == direction and self.passed[direction] > self.faults[0][1]:
                    self.faults.pop(0)[2]()
                    break
        for end in (source, target):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
