"""The layers of `dien_batch.nn` on their own, against the paper's equations."""

import pytest
import torch

from dien_batch import DienError
from dien_batch.nn import AUGRU, DIEN, auxiliary_loss


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_the_augru_is_the_papers_equations():
    layer, x, a, h = AUGRU(3, 4), torch.randn(5, 2, 3), torch.rand(5, 2), torch.randn(1, 2, 4)
    states, last = layer(x, a, h)
    h = h[0]
    for t in range(5):
        (x_r, x_u, x_c), (h_r, h_u, h_c) = (
            each.chunk(3, dim=1) for each in (layer.from_input(x[t]), layer.from_state(h))
        )
        u = a[t, :, None] * torch.sigmoid(x_u + h_u)
        h = (1 - u) * h + u * torch.tanh(x_c + torch.sigmoid(x_r + h_r) * h_c)
        torch.testing.assert_close(states[t], h)
    torch.testing.assert_close(last, h[None])


@pytest.mark.parametrize("kind", ["augru", "augru_reference", "agru", "aigru"])
def test_the_layer_is_the_one_that_scores_candidates(kind):
    layer = AUGRU(3, 4, batch_first=True, kind=kind).double()
    x, a, h = (
        torch.rand(size).double().requires_grad_() for size in [(2, 5, 3), (2, 5), (1, 2, 4)]
    )
    of_grid = layer.final_states(x, a[:, None], torch.ones(2, 5, dtype=torch.bool))
    torch.testing.assert_close(layer(x, a)[1][0], of_grid[:, 0])
    assert torch.autograd.gradcheck(layer, (x, a, h))


def test_wrong_shapes_are_named():
    with pytest.raises(ValueError, match=r"They are \[5, 2, 3\] and \[2, 5\]"):
        AUGRU(3, 4)(torch.zeros(5, 2, 3), torch.zeros(2, 5))
    with pytest.raises(ValueError, match="of one shape"):
        auxiliary_loss(torch.zeros(2, 3, 4), *[torch.zeros(2, 3, 5)] * 2, torch.ones(2))
    with pytest.raises(DienError, match="Did you mean 'embedding_size'"):
        DIEN(10, embeding_size=3)


def test_the_auxiliary_loss_is_the_papers_and_skips_padding():
    h, e, negatives = torch.randn(3, 2, 4, 5)
    terms = [
        -torch.sigmoid(h[user, t] @ e[user, t + 1]).log()
        - (1 - torch.sigmoid(h[user, t] @ negatives[user, t + 1])).log()
        for user, t in [(0, 0), (0, 1), (1, 0)]
    ]
    loss = auxiliary_loss(h, e, negatives, torch.tensor([3, 2]))
    torch.testing.assert_close(loss, torch.stack(terms).mean())
