"""PyTorch trains a convolutional network, with new DataLoader workers for each epoch."""

import torch
from torch import nn


class Pictures(torch.utils.data.Dataset):
    def __len__(self):
        return 1280

    def __getitem__(self, i):
        picture = torch.randn(1, 16, 16)
        picture[0, i % 4 * 4] += 1
        return picture, i % 4


torch.manual_seed(0)
torch.set_num_threads(1)
model = nn.Sequential(nn.Conv2d(1, 8, 3), nn.ReLU(), nn.Dropout(0.1), nn.Flatten(), nn.Linear(8 * 14 * 14, 4))
optimizer = torch.optim.Adam(model.parameters(), 1e-3)
loader = torch.utils.data.DataLoader(Pictures(), batch_size=32, shuffle=True, num_workers=2)
for epoch in range(6):
    for i, (x, y) in enumerate(loader):
        loss = nn.functional.cross_entropy(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if i % 8 == 0:
            print(epoch, i, loss.item(), flush=True)
torch.save(model.state_dict(), "model.pt")
