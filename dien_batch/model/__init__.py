"""The network of Zhou et al., "Deep Interest Evolution Network" (AAAI 2019, arXiv:1809.03672)."""

from dien_batch.model._auxiliary import SoftmaxLoss, auxiliary_loss
from dien_batch.model._click import ClickDIEN
from dien_batch.model._embedding import FieldEmbedding, ItemEmbedding, Projected
from dien_batch.model._events import Recency
from dien_batch.model._head import Dice, Head
from dien_batch.model._interest_layers import AUGRU, Extractor
from dien_batch.model._next_item import AFFINITY_SCALE, NextItemDIEN, affinity
from dien_batch.model._ranker import NETWORK_FEATURES, Ranker
from dien_batch.model._trunk import DIEN, Encoding, Past, Sizes, step_places, take_steps
