"""Checks an exchange against its weights, without gathering whole models."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from workload.contract.record import RunError

_PIECE = 1024
_EPSILON = torch.finfo(torch.float32).eps
_ADVICE = "No time is reported for wrong data. Suspect this node's memory or network, and run again."


@dataclass(frozen=True)
class Sketch:
    """A weighted sum of each piece of a model. It is linear, so a mixture of models has the mixture of sketches."""

    sums: list[float]
    magnitudes: list[float]

    @classmethod
    def of(cls, flat: Tensor) -> "Sketch":
        pieces = torch.nn.functional.pad(flat.double(), (0, -len(flat) % _PIECE)).view(-1, _PIECE)
        weights = torch.linspace(1, 2, _PIECE, dtype=torch.float64, device=flat.device)
        return cls((pieces @ weights).tolist(), (pieces.abs() @ weights).tolist())


def check_mixture(found: Tensor, sources: Sequence[Sketch], what: str) -> None:
    """`found` must be the plain mean of the sources, to within float32's rounding."""
    sums, magnitudes = (
        torch.tensor([getattr(source, name) for source in sources], dtype=torch.float64).mean(0)
        for name in ("sums", "magnitudes")
    )
    errors = (torch.tensor(Sketch.of(found).sums, dtype=torch.float64) - sums).abs()
    # Roundings of a piece's elements mostly cancel, so this is far beyond what they add up to.
    wrong = ~(errors <= magnitudes * _EPSILON * (1 + len(sources) ** 0.5))
    if wrong.any():
        first = int(wrong.byte().argmax()) * _PIECE
        raise RunError("WrongResult", f"{what} is wrong among its elements {first} to {first + _PIECE - 1}.", _ADVICE)


def check_finite(loss: Tensor, flat: Tensor, round_number: int) -> float:
    if not (loss.isfinite() and flat.isfinite().all()):
        message = f"Training is not finite in round {round_number}; the loss is {float(loss)}."
        raise RunError("LossNotFinite", message, "Lower model-sync.lr. If only one rank has it, suspect its device.")
    return float(loss)
