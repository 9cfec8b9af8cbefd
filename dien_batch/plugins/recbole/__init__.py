"""dien-batch's network as a RecBole model, which RecBole knows as "DIENBatch".

`DIEN` is this package's whole public API. The other names are for the commands.
"""

from dien_batch._errors import DienError

try:
    import recbole
except ImportError as error:
    raise DienError(
        "RecBole is not installed. Install the `recbole` extra, on Python 3.11."
    ) from error

from dien_batch.plugins.recbole._import import import_checkpoint
from dien_batch.plugins.recbole._model import DIEN
from dien_batch.plugins.recbole._patches import patch_recbole, register_model
from dien_batch.plugins.recbole._train import train_in_recbole

__all__ = ["DIEN", "import_checkpoint", "train_in_recbole"]

patch_recbole()
register_model(DIEN)
