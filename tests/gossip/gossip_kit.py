import torch

NAMES = {
    "StaticDirectedLinearGraph": "ring",
    "FullyConnectedGraph": "fully_connected",
    "DynamicDirectedExponentialGraph": "exponential",
    "DynamicDirectedLinearGraph": "linear",
    "DynamicBipartiteExponentialGraph": "bipartite_exponential",
    "DynamicBipartiteLinearGraph": "bipartite_linear",
}


def tensors(model, device="cpu"):
    return {name: torch.tensor(value, device=device) for name, value in model.items()}


def on_cpu(model):
    return {name: tensor.cpu() for name, tensor in model.items()}
