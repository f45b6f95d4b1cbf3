"""PyTorch trains with lasting DataLoader workers, and logs to TensorBoard."""

import shutil
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torch.utils.tensorboard import SummaryWriter

torch.manual_seed(1)
torch.set_num_threads(1)
x = torch.randn(2048, 16)
loader = DataLoader(
    TensorDataset(x, x[:, :1] * x[:, 1:2]), 64, shuffle=True, num_workers=2, persistent_workers=True
)
model = nn.Sequential(nn.Linear(16, 128), nn.BatchNorm1d(128), nn.GELU(), nn.Linear(128, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.02, momentum=0.9)
with SummaryWriter("runs", flush_secs=1) as writer:
    for epoch in range(12):
        for i, (inputs, targets) in enumerate(loader):
            loss = nn.functional.mse_loss(model(inputs), targets)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            writer.add_scalar("loss", loss.item(), epoch * len(loader) + i)
        print(epoch, loss.item(), flush=True)

# The event file holds times and the host's name, so only its values are kept.
with open("loss.csv", "w") as out:
    for event in EventAccumulator("runs").Reload().Scalars("loss"):
        print(event.step, event.value, sep=",", file=out)
shutil.rmtree("runs")
