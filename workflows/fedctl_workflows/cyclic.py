from dataclasses import dataclass

from pydantic import NonNegativeInt

from fedctl import ClientCount, ModelController


@dataclass(eq=False)
class Cyclic(ModelController):
    """Cyclical weight transfer (Chang et al. 2018): the model visits clients one at a time, and is never averaged.

    Args:
        num_clients: How many clients are visited in a round.
        num_rounds: How many rounds to run.
        start_round: The number of the first round.
        memory_gc_rounds: Clean memory every this many rounds; 0 is never.
    """

    resumable = True
    needs_params = True

    num_clients: ClientCount = 2
    num_rounds: NonNegativeInt = 5
    start_round: NonNegativeInt = 0
    memory_gc_rounds: NonNegativeInt = 0

    def run(self) -> None:
        model = self.load_model()
        for number in self.rounds(self.num_rounds, self.start_round):
            for client in self.sample_clients(self.num_clients):
                for result in self.send_model_and_wait(targets=[client], data=model):  # none if the task was lost
                    model.params, model.meta = result.params or model.params, result.meta
            self.save_model(model)
            if self.memory_gc_rounds and (number + 1) % self.memory_gc_rounds == 0:
                self.cleanup_memory()
