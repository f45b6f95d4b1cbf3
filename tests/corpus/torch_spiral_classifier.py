import copy
import math

import torch
import torch.nn as nn
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset, random_split

torch.manual_seed(0)
torch.set_num_threads(1)
device = torch.device("cpu")


class Net(nn.Module):
    def __init__(self, hidden=32):
        super().__init__()
        self.fc1 = nn.Linear(2, hidden)
        self.fc2 = nn.Linear(hidden, hidden)
        self.drop = nn.Dropout(0.1)
        self.out = nn.Linear(hidden, 3)

    def forward(self, x):
        return self.out(self.drop(F.relu(self.fc2(F.relu(self.fc1(x))))))


labels = torch.arange(360) % 3
radius = torch.rand(360)
angle = 4 * radius + labels * 2 * math.pi / 3 + 0.2 * torch.randn(360)
points = torch.stack([radius * angle.cos(), radius * angle.sin()], dim=1)
train_set, val_set = random_split(TensorDataset(points, labels), [288, 72])
train_loader = DataLoader(train_set, batch_size=32, shuffle=True)
val_loader = DataLoader(val_set, batch_size=72)

model = Net().to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=4, gamma=0.5)
best_acc, best_state = -1, None

for epoch in range(10):
    model.train()
    running = 0.0
    for xb, yb in train_loader:
        optimizer.zero_grad()
        loss = F.cross_entropy(model(xb.to(device)), yb.to(device))
        loss.backward()
        optimizer.step()
        running += loss.item() * len(xb)
    scheduler.step()

    model.eval()
    with torch.no_grad():
        acc = sum((model(xb).argmax(1) == yb).sum().item() for xb, yb in val_loader) / len(val_set)
    if acc > best_acc:
        best_acc, best_state = acc, copy.deepcopy(model.state_dict())
    print(
        f"epoch {epoch} loss {running / len(train_set):.5f} acc {acc:.3f} lr {scheduler.get_last_lr()[0]:.4f}"
    )

model.load_state_dict(best_state)
torch.save(model.state_dict(), "best.pt")
print("best", best_acc)
