from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt

from fedctl import ClientCount, FLModel, ModelController, Plan, Problem, Swarm, Topology
from fedctl_plugins.replies import require_params, require_quorum
from fedctl_plugins.rota import Rota

Graph = Literal["ring", "fully_connected", "exponential", "linear", "bipartite_exponential", "bipartite_linear"]
Agent = NonNegativeInt | str


@dataclass(eq=False)
class Gossip(ModelController):
    """Gossip learning (Assran et al. 2019): every client keeps its own model, and mixes it with its peers' each turn.

    Args:
        num_rounds: How many rounds to run. A round has as many turns as there are clients.
        topology: A graph's name, or directed edges `[sender, receiver]` between clients' names or indices.
        peers_per_itr: How many peers a client sends to at a time; by default one, or with edges all of its own.
        rotate: Move on to the next peers after each turn; by default, unless `peers_per_itr` is given.
        sync_freq: How many mixes in a row a client may miss before it waits for its peers. 0 is lockstep.
        mixing: `gala` takes the plain mean. `push_sum` conserves the clients' mean under delays and on any graph.
        min_responses: Fail when fewer clients than this gave a result in their latest turn.
        timeout: Give up on a turn after this many seconds on the job clock; 0 is never.
    """

    resumable = True
    needs_params = True
    task_names = ("train",)
    check_reply = staticmethod(require_params)

    num_rounds: NonNegativeInt = 5
    topology: Graph | list[tuple[Agent, Agent]] = "ring"
    peers_per_itr: PositiveInt | None = None
    rotate: bool | None = None
    sync_freq: NonNegativeInt = 0
    mixing: Literal["gala", "push_sum"] = "gala"
    min_responses: ClientCount | None = None
    timeout: NonNegativeFloat = 0

    def __post_init__(self) -> None:
        self._rotate = self.peers_per_itr is None if self.rotate is None else self.rotate

    def run(self) -> None:
        model, names = self.load_model(), list(self.clients.names)
        graph, push_sum = Topology(self.topology, len(names), self.peers_per_itr, names), self.mixing == "push_sum"
        if not self._rotate and (used := graph.peers_per_itr) < graph.longest_table:
            self.warning(f"each client uses only {used} of its peers; set rotate to use the others")
        swarm = Swarm(graph, model.params, self.state, rotate=self._rotate, sync_freq=self.sync_freq, push_sum=push_sum)
        rota = Rota(swarm, names, lockstep=not self.sync_freq)
        for number in self.rounds(self.num_rounds):
            for starting in rota.turns(self.sample_clients(), [task.client for task in self.in_flight]):
                for rank in starting:
                    self.send_model("train", FLModel(params=swarm.models[rank]), [names[rank]], timeout=self.timeout)
                rota.end_turn(self.receive())
            require_quorum(number, self.min_responses, names, rota.answering)
            model.params, distance = swarm.consensus()
            model.metrics = {"consensus_distance": distance}
            self.save_model(model)
        for name, params in zip(names, swarm.models, strict=True):
            self.save_model(FLModel(params=params), name)

    def check_job(self, plan: Plan) -> Iterator[Problem]:
        names = plan.workload.names
        try:
            Topology(self.topology, len(names), self.peers_per_itr, names).require_connected(self._rotate)
        except ValueError as error:
            yield Problem("workflow.topology", str(error))
