"""Times the network and Ray executors with trainers that do almost nothing, each beside its floor. Linux only."""

import argparse
import contextlib
import itertools
import json
import multiprocessing
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import torch

import fedctl
from fedctl_plugins.network.authority import Authority
from fedctl_plugins.network.kits import SERVER_NAME, Kit
from fedctl_plugins.network.wire import CHUNK_BYTES
from fedctl_sites import deploy

HERE = Path(__file__).resolve().parent


def zeros(count: int, size: int):
    return torch.nn.ParameterList(torch.zeros(size) for _ in range(count))


class AddOne:
    def train(self, model, client):
        for flat in model.params.writable_flats():
            flat.add_(1.0)
        return model


def job_of(clients, rounds, count, size, named=lambda part: part):
    return {
        "base": str(HERE),
        "workflow": {"type": "fedavg", "num_rounds": rounds},
        "clients": {"count": clients},
        "model": {"type": named(zeros), "count": count, "size": size},
        "trainer": named(AddOne),
    }


def median_gap(times):
    return statistics.median(later - earlier for earlier, later in itertools.pairwise(times))


def round_at_sites(*shape):
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch), open("log", "w") as log:
        deploy(job_of(*shape, named=lambda part: f"remote:{part.__name__}"), "run", log)
        return median_gap(json.loads(line)["elapsed"] for line in Path("run/history.jsonl").read_text().splitlines())


def network():
    for sites in (2, 8):
        yield f"network: a round of {sites} sites, 1 kB model", f"{round_at_sites(sites, 200, 1, 250) * 1e3:.1f} ms"
    for count in (10, 10_000):
        seconds = round_at_sites(2, 30, count, 1_000_000 // count)
        yield f"network: a round of 2 sites, 4 MB in {count:,} tensors", f"{seconds * 1e3:.1f} ms"


def bare_site(kits, port, chunks, barrier):
    kit, chunk = Kit(kits / "site", for_server=False), bytes(CHUNK_BYTES)
    credentials = grpc.ssl_channel_credentials(kit.authority, kit.key, kit.certificate)
    options = [("grpc.ssl_target_name_override", SERVER_NAME), ("grpc.enable_http_proxy", 0)]
    with grpc.secure_channel(f"127.0.0.1:{port}", credentials, options) as channel:
        for _ in range(3):
            assert sum(1 for _ in channel.unary_stream("/bare/Down")(b"")) == chunks
            channel.stream_unary("/bare/Up")(itertools.repeat(chunk, chunks))
            barrier.wait()


def floor(sites=4, nbytes=400_000_000):
    """The bytes of a silo-net round through grpcio and TLS alone: none is read, stored or averaged."""
    chunks, chunk, processes = nbytes // CHUNK_BYTES, bytes(CHUNK_BYTES), multiprocessing.get_context("spawn")
    handlers = {
        "Down": grpc.unary_stream_rpc_method_handler(lambda *_: itertools.repeat(chunk, chunks)),
        "Up": grpc.stream_unary_rpc_method_handler(lambda messages, _: b"%d" % sum(map(len, messages))),
    }
    with tempfile.TemporaryDirectory() as scratch:
        Authority.create(kits := Path(scratch), ["site"], days=1)
        kit, barrier = Kit(kits / "server", for_server=True), processes.Barrier(sites + 1, timeout=120)
        server = grpc.server(ThreadPoolExecutor(sites), [grpc.method_handlers_generic_handler("bare", handlers)])
        credentials = grpc.ssl_server_credentials([(kit.key, kit.certificate)], kit.authority, require_client_auth=True)
        port = server.add_secure_port("127.0.0.1:0", credentials)
        server.start()
        for _ in range(sites):
            processes.Process(target=bare_site, args=(kits, port, chunks, barrier)).start()
        ends = [(barrier.wait(), time.perf_counter())[1] for _ in range(3)]
        server.stop(None)
    yield "Bare grpcio over TLS: the bytes of a silo-net round", f"{median_gap(ends):.2f} s"


def ray():
    sys.path.append(str(HERE.parent / "tests"))
    from ray_cluster import ADDRESS, isolated_cluster

    def round_on(executor, *shape):
        with tempfile.TemporaryDirectory() as scratch:
            history = cluster.call(fedctl.run, {**job_of(*shape), "executor": executor}, scratch).history
            return median_gap(line["elapsed"] for line in history[len(history) // 3 :])

    on_ray = {"type": "ray", "address": ADDRESS}
    for nodes, executors in {1: {"local": "local", "ray, one node": on_ray}, 2: {"ray, two nodes": on_ray}}.items():
        with isolated_cluster(nodes) as cluster:
            for name, executor in executors.items():
                yield f"{name}: an idle task, 100 a round", f"{round_on(executor, 100, 60, 1, 250) * 1e4:.0f} us"
                yield (
                    f"{name}: a round of 4 clients, 100 MB",
                    f"{round_on(executor, 4, 12, 1, 25_000_000) * 1e3:.0f} ms",
                )


if __name__ == "__main__":
    groups = {group.__name__: group for group in (network, floor, ray)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--groups", nargs="+", choices=groups, default=list(groups))
    print("| Case | Result |\n|---|--:|")
    for name in parser.parse_args().groups:
        for row in groups[name]():
            print(f"| {' | '.join(row)} |", flush=True)
