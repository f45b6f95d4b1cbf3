"""REINFORCE on a noisy corridor, with a batch of walkers per update."""

from dataclasses import dataclass

import torch
from torch.distributions import Categorical


@dataclass
class Config:
    length: int = 7
    horizon: int = 10
    walkers: int = 32
    updates: int = 30
    lr: float = 0.3
    seed: int = 4


def rollout(policy, cfg, noise):
    pos = torch.zeros(cfg.walkers, dtype=torch.long)
    log_probs, reward = [], torch.zeros(cfg.walkers)
    for _ in range(cfg.horizon):
        dist = Categorical(logits=policy(pos))
        action = dist.sample()
        log_probs.append(dist.log_prob(action))
        slipped = torch.rand(cfg.walkers, generator=noise) < 0.1
        pos = (pos + torch.where(slipped, 0, 2 * action - 1)).clamp(0, cfg.length - 1)
        reward += (pos == cfg.length - 1) + 0.02 * pos
    return torch.stack(log_probs).sum(0), reward


def train(cfg):
    torch.manual_seed(cfg.seed)
    noise = torch.Generator().manual_seed(cfg.seed + 1)
    policy = torch.nn.Embedding(cfg.length, 2)
    torch.nn.init.zeros_(policy.weight)
    opt = torch.optim.SGD(policy.parameters(), lr=cfg.lr, momentum=0.8)
    sched = torch.optim.lr_scheduler.LambdaLR(opt, lambda k: 1 - k / (2 * cfg.updates))
    for k in range(cfg.updates):
        logp, reward = rollout(policy, cfg, noise)
        advantage = (reward - reward.mean()) / (reward.std() + 1e-6)
        opt.zero_grad(set_to_none=True)
        (-(logp * advantage).mean()).backward()
        grad_norm = torch.nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
        opt.step()
        sched.step()
        if k % 5 == 0:
            print(f"update {k:2d}  reward {reward.mean():.4f}  |g| {grad_norm:.4f}")
    return policy


if __name__ == "__main__":
    torch.set_num_threads(1)
    print("P(right):", train(Config()).weight.detach().softmax(1)[:, 1])
