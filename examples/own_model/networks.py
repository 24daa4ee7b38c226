"""A launch ships this file too, because config.py imports it."""

import torch
from torch import nn


class Vae(nn.Module):
    def __init__(self, latent):
        super().__init__()
        self.encoder = nn.Sequential(
            nn.Conv2d(1, 16, 4, 2, 1),
            nn.ReLU(),
            nn.Conv2d(16, 32, 4, 2, 1),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(32 * 8 * 8, 2 * latent),
        )
        self.decoder = nn.Sequential(
            nn.Linear(latent, 32 * 8 * 8),
            nn.ReLU(),
            nn.Unflatten(1, (32, 8, 8)),
            nn.ConvTranspose2d(32, 16, 4, 2, 1),
            nn.ReLU(),
            nn.ConvTranspose2d(16, 1, 4, 2, 1),
        )

    def forward(self, image):
        """Takes a batch's keys as keywords, and returns its outputs and its named losses."""
        mean, log_variance = self.encoder(image).chunk(2, dim=1)
        rebuilt = self.decoder(mean + torch.randn_like(mean) * (log_variance / 2).exp())
        divergence = (mean**2 + log_variance.exp() - log_variance - 1).sum(dim=1) / 2
        return {"rebuilt": rebuilt}, {"pixels": (rebuilt - image) ** 2, "divergence": divergence}
