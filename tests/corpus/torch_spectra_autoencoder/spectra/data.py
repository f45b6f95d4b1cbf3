import torch
from torch.utils.data import Dataset


class Spectra(Dataset):
    def __init__(self, n, channels):
        grid = torch.linspace(0, 1, channels)
        centre, width = 0.2 + 0.6 * torch.rand(n, 1), 0.04 + 0.08 * torch.rand(n, 1)
        self.flux = 1 / (1 + ((grid - centre) / width) ** 2)

    def __len__(self):
        return len(self.flux)

    def __getitem__(self, i):
        return {"noisy": self.flux[i] + 0.05 * torch.randn_like(self.flux[i]), "clean": self.flux[i]}
