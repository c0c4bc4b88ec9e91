"""A client as Flower's are written."""

import torch
from flwr.client import NumPyClient
from task import load_data, new_net, train


class FlowerClient(NumPyClient):
    def __init__(self, net, loader):
        self.net, self.loader = net, loader

    def fit(self, parameters, config):
        self.net.load_state_dict(dict(zip(self.net.state_dict(), map(torch.tensor, parameters), strict=True)))
        train(self.net, self.loader, torch.optim.SGD(self.net.parameters(), lr=0.1))
        return [value.numpy() for value in self.net.state_dict().values()], len(self.loader.dataset), {}


def client_fn(context):
    loader = load_data(context.node_config["partition-id"], context.node_config["num-partitions"])
    return FlowerClient(new_net(), loader).to_client()
