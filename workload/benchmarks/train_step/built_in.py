"""The two built-in models, written as profiles like a user's own."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from workload.contract.benchmarks.train_step import HEAD_WIDTH, TrainStepOptions

_SAMPLES = 64


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.heads = width // (HEAD_WIDTH if width % 64 else 64)
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attention_in, self.attention_out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, hidden: Tensor) -> Tensor:
        projected = self.attention_in(self.attention_norm(hidden)).unflatten(2, [3, self.heads, -1])
        queries, keys, values = projected.permute(2, 0, 3, 1, 4).unbind()
        attended = functional.scaled_dot_product_attention(queries, keys, values, is_causal=True)
        hidden = hidden + self.attention_out(attended.transpose(1, 2).flatten(2))
        return torch.add(hidden, self.mlp(self.mlp_norm(hidden)))


class Transformer(nn.Module):
    """A decoder in the manner of GPT-2."""

    def __init__(self, options: TrainStepOptions) -> None:
        super().__init__()
        self.embedding = nn.Embedding(options.vocabulary, options.width)
        self.positions = nn.Parameter(torch.randn(options.sequence_length, options.width))
        self.blocks = nn.ModuleList(Block(options.width) for _ in range(options.num_layers))
        self.head = nn.Sequential(nn.LayerNorm(options.width), nn.Linear(options.width, options.vocabulary, bias=False))

    def forward(self, tokens: Tensor) -> Tensor:
        hidden = self.embedding(tokens[:, :-1]) + self.positions
        for block in self.blocks:
            hidden = block(hidden)
        logits: Tensor = self.head(hidden)
        return logits


class Autoencoder(nn.Module):
    """Halves an image's sides four times, then doubles them again."""

    def __init__(self, options: TrainStepOptions) -> None:
        super().__init__()
        steps = list(pairwise([3, *(options.width // share for share in (8, 4, 2, 1))]))
        down = [layer for few, many in steps for layer in (nn.Conv2d(few, many, 4, 2, 1), nn.SiLU())]
        up = [layer for few, many in steps[::-1] for layer in (nn.ConvTranspose2d(many, few, 4, 2, 1), nn.SiLU())]
        self.encoder, self.decoder = nn.Sequential(*down), nn.Sequential(*up[:-1])

    def forward(self, image: Tensor) -> Tensor:
        rebuilt: Tensor = self.decoder(self.encoder(image))
        return rebuilt


class _Profile:
    batchsize = 8

    def __init__(self, options: TrainStepOptions, seed: int) -> None:
        self._options, self._generator = options, torch.Generator().manual_seed(seed)

    def get_optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        return torch.optim.AdamW(model.parameters(), lr=1e-4, fused=next(model.parameters()).is_cuda)

    def get_loss_weights(self) -> dict[str, float]:
        return {"loss": 1.0}


class TransformerProfile(_Profile):
    @property
    def tokens_per_sample(self) -> int:
        return self._options.sequence_length

    @property
    def flops_per_sample(self) -> int:
        """Six for each weight in a matrix product and token, and attention's own two products, unmasked."""
        layers, width, tokens = self._options.num_layers, self._options.width, self._options.sequence_length
        weights = 12 * layers * width**2 + width * self._options.vocabulary
        return tokens * (6 * weights + 12 * layers * width * tokens)

    def get_dataset(self) -> list[dict[str, Tensor]]:
        shape = (_SAMPLES, self._options.sequence_length + 1)
        return [{"tokens": row} for row in torch.randint(self._options.vocabulary, shape, generator=self._generator)]

    def get_model(self, dataset: object) -> nn.Module:
        return Transformer(self._options)

    def get_losses(self, logits: Tensor, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        return {"loss": functional.cross_entropy(logits.flatten(0, 1), batch["tokens"][:, 1:].flatten())}


class AutoencoderProfile(_Profile):
    def get_dataset(self) -> list[dict[str, Tensor]]:
        side = self._options.image_size
        return [{"image": image} for image in torch.rand(_SAMPLES, 3, side, side, generator=self._generator)]

    def get_model(self, dataset: object) -> nn.Module:
        return Autoencoder(self._options)

    def get_losses(self, rebuilt: Tensor, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        return {"loss": functional.mse_loss(rebuilt.float(), batch["image"])}


def built_in_profile(options: TrainStepOptions, seed: int) -> object:
    return (TransformerProfile if options.model == "transformer" else AutoencoderProfile)(options, seed)
