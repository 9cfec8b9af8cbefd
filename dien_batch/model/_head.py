"""The MLP that turns features into logits, and the activations that other layers use too."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from dien_batch._config import ModelConfig


class Dice(nn.Module):
    """The activation of DIN (Zhou et al., KDD 2018): a PReLU with a smooth kink at the data's mean.

    Outside training it uses stored statistics, so a score never depends on other rows.
    """

    def __init__(self, size: int) -> None:
        super().__init__()
        self.normalize = nn.BatchNorm1d(size, eps=1e-8, affine=False)
        self.alpha = nn.Parameter(torch.zeros(size))

    def forward(self, values: Tensor) -> Tensor:
        """[rows, size] to the same."""
        gate = torch.sigmoid(self.normalize(values))
        return values * (self.alpha + (1 - self.alpha) * gate)


class Head(nn.Module):
    """The paper's last layers: an MLP over the final interest, the target and other features."""

    def __init__(self, inputs: int, config: ModelConfig, outputs: int = 1) -> None:
        super().__init__()
        sizes = [inputs, *config.head_sizes]
        activation = Dice if config.activation == "dice" else nn.PReLU
        self.normalize = nn.BatchNorm1d(inputs) if config.head_norm else nn.Identity()
        self.layers = nn.Sequential()
        for before, after in pairwise(sizes):
            self.layers.extend([nn.Linear(before, after), activation(after)])
        self.output = nn.Linear(sizes[-1], outputs)

    def forward(self, features: Tensor) -> Tensor:
        """[users, candidates, inputs] to [users, candidates, outputs] logits."""
        rows = self.normalize(features.flatten(0, 1))
        return self.output(self.layers(rows)).reshape(*features.shape[:2], self.output.out_features)


def exact_sigmoid(logits: Tensor) -> Tensor:
    """ONNX Runtime's Sigmoid has an absolute error near 1e-7, which swamps tiny probabilities."""
    return 1 / (1 + torch.exp(-logits))


def quick_tanh(values: Tensor) -> Tensor:
    """tanh(x) = 2 sigmoid(2x) - 1, since PyTorch's tanh takes three times as long on an AMD CPU."""
    if values.is_cuda or values.dtype == torch.float16:  # fp16 would lose digits near zero
        return values.tanh()
    return (2 * values).sigmoid_().mul(2).sub_(1)
