"""dien-batch's network as a RecBole model. `DIEN` is this package's whole public API."""

from dien_batch._errors import DienError

try:
    import recbole  # noqa: F401
except ImportError as error:
    raise DienError("RecBole is not installed. Install the `recbole` extra.") from error

from dien_batch.plugins.recbole._compatibility import patch_recbole
from dien_batch.plugins.recbole._model import DIEN

__all__ = ["DIEN"]

patch_recbole()
