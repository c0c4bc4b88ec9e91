"""A2C agents on CartPole. Only their weights are gossiped: each keeps its optimiser and its simulators."""

import gymnasium
import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Categorical

from fedctl import Client, FLModel

SIMULATOR_STATE = ("state", "steps", "prev_done")
REPORTED_EPISODES = 32
REWARD_SCALE = 0.1  # keeps the critic's gradient from drowning the actor's


class ActorCritic(nn.Module):
    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.actor, self.critic = (
            nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, outputs))
            for outputs in (2, 1)
        )


class A2C:
    """Advantage actor-critic (Mnih et al. 2016).

    Args:
        updates: Rollouts in a turn, with one update after each.
        rollout: Steps in a rollout.
        simulators: How many each agent steps at once.
        lr: RMSprop's learning rate.
        discount: The weight of the next step's return.
    """

    def __init__(
        self, updates: int = 2, rollout: int = 20, simulators: int = 16, lr: float = 1e-3, discount: float = 0.99
    ) -> None:
        self.updates, self.rollout, self.lr, self.discount = updates, rollout, lr, discount
        self.envs = gymnasium.make_vec("CartPole-v1", simulators, vectorization_mode="vector_entry_point").unwrapped

    def train(self, model: FLModel, client: Client) -> FLModel:
        net, state = client.module, client.state
        optimizer = torch.optim.RMSprop(net.parameters(), self.lr, alpha=0.99, eps=1e-5)
        self.envs.reset(seed=client.seed)
        if state:
            optimizer.load_state_dict(state["optimizer"])
            for name in SIMULATOR_STATE:
                setattr(self.envs, name, state[name].numpy())
        returns = state.get("returns", [])
        for _ in range(self.updates):
            optimizer.zero_grad()
            self.loss(net, client.device, returns).backward()
            nn.utils.clip_grad_norm_(net.parameters(), 0.5)
            optimizer.step()
        state.update({name: torch.from_numpy(getattr(self.envs, name)) for name in SIMULATOR_STATE})
        state.update(optimizer=optimizer.state_dict(), returns=returns[-REPORTED_EPISODES:])
        return FLModel(params=net.state_dict(), metrics={"mean_return": np.mean(state["returns"] or [0])})

    def loss(self, net: ActorCritic, device: torch.device, returns: list[int]) -> Tensor:
        """Steps the simulators, and adds the return of each episode that ends to `returns`."""

        def tensor(array: np.ndarray) -> Tensor:
            return torch.tensor(array, dtype=torch.float32, device=device)

        envs, steps = self.envs, []
        with torch.no_grad():
            for _ in range(self.rollout):
                seen, counts = tensor(envs.state.T), tensor(~envs.prev_done)  # after an end, one step only resets
                action = Categorical(logits=net.actor(seen), validate_args=False).sample()
                _, reward, fell, timed_out, _ = envs.step(action.cpu().numpy())
                returns += envs.steps[fell | timed_out].tolist()
                steps.append((seen, action, counts, tensor(reward * REWARD_SCALE), tensor(~fell)))
            seen, action, counts, reward, stands = map(torch.stack, zip(*steps, strict=True))
            target, targets = net.critic(tensor(envs.state.T))[:, 0], []
        values = net.critic(seen)[..., 0]
        for step in reversed(range(self.rollout)):
            target = torch.where(counts[step] > 0, reward[step] + self.discount * stands[step] * target, values[step])
            targets.append(target.detach())
        advantage = torch.stack(targets[::-1]) - values
        policy = Categorical(logits=net.actor(seen), validate_args=False)
        losses = 0.5 * advantage**2 - advantage.detach() * policy.log_prob(action) - 0.01 * policy.entropy()
        return (losses * counts).mean()
