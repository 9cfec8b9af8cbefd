"""Pre-split data sets (`benchmark_filename`), which RecBole's own DIEN data set cannot take."""

from typing import Any

import numpy as np
from recbole.data.dataset import DIENDataset
from recbole.utils import FeatureSource, FeatureType

_SPLIT = "dien_batch_split"


class PreSplitEvents(DIENDataset):
    """For pre-split files of events that have no history column.

    They are read as one log, so that a validation or test row has the user's earlier rows as its
    history. Afterwards they are split again.
    """

    def _load_inter_feat(self, token: str, dataset_path: str) -> None:
        super()._load_inter_feat(token, dataset_path)
        sizes = self.file_size_list
        added = {_SPLIT: np.repeat(np.arange(len(sizes)), sizes)}
        if self.time_field not in self.inter_feat:
            added[self.time_field] = np.arange(sum(sizes))
        for name, values in added.items():
            self.inter_feat[name] = values.astype(float)
            self.set_field_property(name, FeatureType.FLOAT, FeatureSource.INTERACTION, 1)
        self.config["benchmark_filename"] = None
        self._splits = len(sizes)

    def _data_processing(self) -> None:
        splits = self.inter_feat[_SPLIT].to_numpy(copy=True)
        super()._data_processing()  # it filters no row of pre-split data, but may rescale floats
        self.inter_feat[_SPLIT] = splits

    def build(self) -> list[Any]:
        self._change_feat_format()
        splits = self.inter_feat[_SPLIT]
        return [self.copy(self.inter_feat[splits == number]) for number in range(self._splits)]
