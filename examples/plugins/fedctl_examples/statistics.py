from fedctl import Client, FLModel, ModelController, Registry, hookimpl


class Statistics(ModelController):
    """The mean and standard deviation of each input feature over all clients' examples. It needs no model."""

    task_names = ("describe",)
    reply_extras = ("mean", "squares")

    def run(self) -> None:
        count, mean, squares = 0, 0.0, 0.0
        for result in self.send_model_and_wait("describe"):
            if own := result.num_samples:
                gap, count = result.extras["mean"] - mean, count + own
                mean = mean + gap * own / count
                squares = squares + result.extras["squares"] + gap**2 * own * (count - own) / count
        if not count:
            self.warning("no client with data answered")
            return
        self.save_model(
            FLModel(metrics={"count": count, "mean": mean.tolist(), "std": (squares / count).sqrt().tolist()})
        )


class Moments:
    """Reports the mean of a client's inputs, and the sum of their squared distances from it."""

    def describe(self, model: FLModel, client: Client) -> FLModel:
        if not client.data:
            return FLModel(num_samples=0)
        inputs = client.data.tensors[0].flatten(1).double()
        mean = inputs.mean(0)
        return FLModel(extras={"mean": mean, "squares": (inputs - mean).square().sum(0)}, num_samples=len(inputs))


@hookimpl
def register(registry: Registry) -> None:
    registry.add("workflow", "statistics", Statistics)
    registry.add("trainer", "moments", Moments)
