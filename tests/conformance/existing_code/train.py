"""A script as FLARE's are written. Its optimiser's momentum lasts from turn to turn."""

import torch
from task import load_data, new_net, train

import fedctl.client as flare

flare.init()
net, loader = new_net(), load_data(int(flare.get_site_name().removeprefix("site-")) - 1, 3)
optimizer = torch.optim.SGD(net.parameters(), lr=0.05, momentum=0.9)
while flare.is_running():
    net.load_state_dict(flare.receive().params)
    train(net, loader, optimizer)
    flare.send(flare.FLModel(params=net.state_dict(), meta={"NUM_STEPS_CURRENT_ROUND": len(loader)}))
