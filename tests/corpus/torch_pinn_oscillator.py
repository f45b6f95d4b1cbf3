# physics-informed net for u'' + 2 d u' + w^2 u = 0
import torch
from torch import nn
from tqdm import tqdm

torch.set_num_threads(1)
torch.set_default_dtype(torch.float64)
torch.manual_seed(123)
d, w = 0.5, 3.0

net = nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 1))
t = torch.linspace(0, 1.5, 32).view(-1, 1).requires_grad_()


def u(t):
    return 1 + t**2 * net(t)  # builds in u(0)=1, u'(0)=0


def D(y):
    return torch.autograd.grad(y.sum(), t, create_graph=True)[0]


def residual():
    y = u(t)
    dy = D(y)
    return (D(dy) + 2 * d * dy + w**2 * y).pow(2).mean()


opt = torch.optim.AdamW(net.parameters(), lr=3e-2)
sched = torch.optim.lr_scheduler.CosineAnnealingLR(opt, 50)
pbar = tqdm(range(50))
for i in pbar:
    loss = residual()
    opt.zero_grad()
    loss.backward()
    opt.step()
    sched.step()
    if i % 10 == 0:
        pbar.set_description("loss %.3g" % loss.item())
        print("adam", i, "%.6f" % loss.item())

opt = torch.optim.LBFGS(net.parameters(), max_iter=8, line_search_fn="strong_wolfe")


def closure():
    opt.zero_grad()
    l = residual()
    l.backward()
    return l


for i in range(3):
    print("lbfgs", i, "%.6f" % opt.step(closure).item())

wd = (w**2 - d**2) ** 0.5
exact = torch.exp(-d * t) * (torch.cos(wd * t) + d / wd * torch.sin(wd * t))
print("max error %.6f" % (u(t) - exact).abs().max().item())
