from dataclasses import dataclass

from pydantic import NonNegativeFloat, NonNegativeInt

from fedctl import ClientCount, ModelController
from fedctl_plugins.replies import check_quorum, require_quorum


@dataclass(eq=False)
class Cyclic(ModelController):
    """Cyclical weight transfer (Chang et al. 2018): the model visits clients one at a time, and is never averaged.

    Args:
        num_clients: How many clients are visited in a round.
        num_rounds: How many rounds to run.
        start_round: The number of the first round.
        memory_gc_rounds: Clean memory every this many rounds; 0 is never.
        min_responses: Fail when fewer of a round's clients than this give a result.
        timeout: Pass over a client after this many seconds on the job clock; 0 is never.
    """

    resumable = True
    needs_params = True
    task_names = ("train",)

    num_clients: ClientCount = 2
    num_rounds: NonNegativeInt = 5
    start_round: NonNegativeInt = 0
    memory_gc_rounds: NonNegativeInt = 0
    min_responses: ClientCount | None = None
    timeout: NonNegativeFloat = 0

    def __post_init__(self) -> None:
        check_quorum(self.min_responses, self.num_clients)

    def run(self) -> None:
        model = self.load_model()
        for number in self.rounds(self.num_rounds, self.start_round):
            clients, replied = self.sample_clients(self.num_clients), []
            for client in clients:
                for result in self.send_model_and_wait(targets=[client], data=model, timeout=self.timeout):
                    replied.append(client)
                    if result.num_samples:
                        model.params, model.meta = result.params or model.params, result.meta
            require_quorum(number, self.min_responses, clients, replied)
            self.save_model(model)
            if self.memory_gc_rounds and (number + 1) % self.memory_gc_rounds == 0:
                self.cleanup_memory()
