"""A model of your own for `train-step`: a variational autoencoder of pictures of discs.

orchestrator launch train-step --local --set train-step.config=examples/own_model/config.py
"""

from pathlib import Path

import torch
from networks import Vae


class Discs(torch.utils.data.Dataset):
    """Drawn when asked for, so that the loader has work to do."""

    def __len__(self):
        return 10_000

    def __getitem__(self, index):
        x, y, radius = torch.rand(3, generator=torch.Generator().manual_seed(index))
        axis = torch.linspace(0, 1, 32)
        inside = (axis - x) ** 2 + (axis[:, None] - y) ** 2 < (0.1 + radius / 4) ** 2
        return {"image": inside.float()[None]}


class Train:
    batchsize = 32

    def __init__(self, latent=16, lr=1e-3, data=None):
        """Takes `profile_args`, and the folder named by the option `data`."""
        self.latent, self.lr, self.data = latent, lr, data

    def get_dataset(self):
        if self.data is None:
            return Discs()
        return [{"image": torch.load(path)} for path in sorted(Path(self.data).glob("*.pt"))]

    def get_model(self, dataset):
        return Vae(self.latent)

    def get_optimizer(self, model):
        return torch.optim.Adam(model.parameters(), lr=self.lr)

    def get_loss_weights(self):
        return {"pixels": 1.0, "divergence": 0.001}
