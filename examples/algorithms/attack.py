from dataclasses import dataclass

from fedctl import FLModel, ModelController, hookimpl


@dataclass(eq=False)
class SignFlip:
    """Stands in for dishonest clients, which send their change reversed and magnified.

    Args:
        fraction: The share of the clients that are dishonest.
        boost: How much they magnify their change.
    """

    fraction: float = 0.2
    boost: float = 5.0

    @hookimpl
    def after_receive(self, controller: ModelController, result: FLModel) -> None:
        clients = controller.clients
        if result.params is not None and clients[str(result.client)].index < self.fraction * len(clients):
            result.params = result.params + result.delta * -(1 + self.boost)
