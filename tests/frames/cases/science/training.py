import numpy as np
import torch
from torch import nn

torch.manual_seed(0)
torch.set_default_dtype(torch.float64)
inputs = np.random.default_rng(0).random((24, 3))
shared = torch.from_numpy(inputs)
model = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 1))
weights = model[0].weight.detach().numpy()
optimizer = torch.optim.Adam(model.parameters())
loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(shared), batch_size=8, shuffle=True)
total = 0
for _ in range(3):
    for (batch,) in loader:
        loss = (model(batch) - batch.sum(1, keepdim=True)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total += loss
        inputs += 0.01
        print(loss, total, weights.sum(), shared.sum())
    with torch.no_grad():
        for parameter in model.parameters():
            print((parameter * 2).requires_grad, parameter.grad.sum())
