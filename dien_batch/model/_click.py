"""The click task, which is the paper's: the head gives the probability of each label."""

from typing import Any

import torch
from torch import Tensor, nn

from dien_batch.model._auxiliary import InnerProductLoss, MLPLoss, SoftmaxLoss
from dien_batch.model._head import exact_sigmoid
from dien_batch.model._trunk import DIEN, Encoding, Sizes

_AUXILIARY_LOSSES = {"inner_product": InnerProductLoss, "mlp": MLPLoss, "softmax": SoftmaxLoss}


class ClickDIEN(DIEN):
    """The head has a logit for each label, and then one for each kind of action in the log.

    The actions are only extra targets for training, and are never scored.
    """

    uncounted_shift: Tensor
    """[labels]: added to the logits of rows that have no usable counters, to calibrate them."""

    def __init__(self, sizes: Sizes, **settings: Any) -> None:
        super().__init__(sizes, **settings)
        self.labels = sizes.labels
        self.auxiliary = None
        if len(self.extractor) and (loss := _AUXILIARY_LOSSES.get(self.config.auxiliary)):
            self.auxiliary = loss(self.interest_width, self.width)
        self.standardize = Standardize(len(sizes.signals)) if sizes.signals else None
        self.counted = None
        """The column of the signals that is 1 if a row has usable counters, and otherwise 0."""
        if "freshness" in sizes.signals:
            self.counted = sizes.signals.index("freshness")
            self.register_buffer("uncounted_shift", torch.zeros(sizes.labels))

    def forward(self, signals: Tensor | None = None, **inputs: Tensor) -> tuple[Tensor, ...]:  # type: ignore[override]
        """
        Args:
            signals: [users, candidates, signals], if the model has any.
            inputs: those of `encode`.

        Returns:
            The first label's probabilities [users, candidates], and attention [users, candidates,
            steps]. A model of several labels adds them all, [users, candidates, labels].
        """
        encoding = self.encode(**inputs)
        logits = self.head(self.features(encoding, signals))[..., : self.labels]
        if self.counted is not None:
            assert signals is not None
            logits = logits + (1 - signals[..., self.counted, None]) * self.uncounted_shift
        probabilities = exact_sigmoid(logits.float())
        outputs = probabilities[..., 0], encoding.attention.float()
        return (*outputs, probabilities) if self.labels > 1 else outputs

    def features(self, encoding: Encoding, signals: Tensor | None) -> Tensor:
        """[users, candidates, features]: the head's input."""
        if self.standardize is None:
            return encoding.features
        return torch.cat([encoding.features, self.standardize(signals)], dim=-1)


class Standardize(nn.Module):
    """Centers and scales the signals, after clipping each to the range that it had in training.

    Counts keep growing with the event log, and an MLP extrapolates badly.
    """

    low: Tensor
    high: Tensor
    center: Tensor
    scale: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        for name, value in [("low", -10.0), ("high", 10.0), ("center", 0.0), ("scale", 1.0)]:
            self.register_buffer(name, torch.full((size,), value))

    def fit(self, signals: Tensor) -> None:
        """From [rows, signals]. The 0.3 keeps a signal that hardly varies from being magnified."""
        signals = signals.to(self.center.device)
        self.low, self.high = signals.amin(dim=0), signals.amax(dim=0)
        self.center, self.scale = signals.mean(dim=0), 1 / (signals.std(dim=0) + 0.3)

    def forward(self, signals: Tensor) -> Tensor:
        within = signals.to(self.low.dtype).maximum(self.low).minimum(self.high)
        return (within - self.center) * self.scale
