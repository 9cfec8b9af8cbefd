"""The network of Zhou et al., "Deep Interest Evolution Network" (AAAI 2019, arXiv:1809.03672).

    embed     e(t) for each behavior, and e_a for the target     _embedding.py, _events.py
    extract   a GRU over e(1..T) gives the interests h(1..T)     _interest_layers.py
    attend    a(t) = softmax over t of h(t) W e_a                _attention.py
    evolve    the AUGRU runs over h(t), gated by a(t)            _interest_layers.py
    score     an MLP over its last state and other features      _head.py
    L_aux     h(t) must tell e(t+1) from other items             _auxiliary.py

`DIEN` in `_trunk.py` joins these. `ClickDIEN` and `NextItemDIEN` add each task's last steps.
"""

from dien_batch.model._auxiliary import SoftmaxLoss, auxiliary_loss
from dien_batch.model._click import ClickDIEN
from dien_batch.model._embedding import FieldEmbedding, ItemEmbedding, PretrainedTable
from dien_batch.model._events import Recency
from dien_batch.model._head import Dice, Head
from dien_batch.model._interest_layers import AUGRU, Extractor
from dien_batch.model._legacy import with_current_names
from dien_batch.model._next_item import AFFINITY_SCALE, NextItemDIEN, affinity
from dien_batch.model._ranker import NETWORK_FEATURES, Ranker
from dien_batch.model._trunk import DIEN, Encoding, Past, Sizes, step_places, take_steps
