import torch
from torch import nn


class VAE(nn.Module):
    def __init__(self, channels, latent):
        super().__init__()
        self.encoder = nn.Sequential(
            nn.Linear(channels, 24), nn.BatchNorm1d(24), nn.GELU(), nn.Linear(24, 2 * latent)
        )
        self.decoder = nn.Sequential(nn.Linear(latent, 24), nn.GELU(), nn.Linear(24, channels))

    def forward(self, x):
        mu, logvar = self.encoder(x).chunk(2, dim=-1)
        z = mu + torch.randn_like(mu) * (logvar / 2).exp()
        return self.decoder(z), 0.5 * (mu**2 + logvar.exp() - 1 - logvar).sum(-1).mean()
