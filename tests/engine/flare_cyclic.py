"""A workflow as a user of NVIDIA FLARE writes one. Only the import is fedctl's."""

from fedctl import FLModel, ModelController, ParamsType, check_non_negative_int, cleanup_memory


class Relay(ModelController):
    def __init__(self, *args, num_clients=2, num_rounds=5, start_round=0, memory_gc_rounds=0, **kwargs):
        super().__init__(*args, **kwargs)
        check_non_negative_int("memory_gc_rounds", memory_gc_rounds)
        self.num_clients, self.num_rounds, self.start_round = num_clients, num_rounds, start_round
        self.memory_gc_rounds = memory_gc_rounds
        self.current_round = None

    def run(self):
        self.info("Relay begins.")
        model: FLModel = self.load_model()
        assert model.params_type == ParamsType.FULL
        model.start_round, model.total_rounds = self.start_round, self.num_rounds
        for self.current_round in range(self.start_round, self.start_round + self.num_rounds):  # noqa: B020
            model.current_round = self.current_round
            for client in self.sample_clients(self.num_clients):
                result = self.send_model_and_wait(targets=[client], data=model)[0]
                assert result.meta["client_name"] == client
                model.params, model.meta = result.params, result.meta
            self.save_model(model)
            if self.memory_gc_rounds and (self.current_round + 1) % self.memory_gc_rounds == 0:
                cleanup_memory()
