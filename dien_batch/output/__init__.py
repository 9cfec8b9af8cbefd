"""How every command writes its result, be it a run, a bundle, a scored table or a single file.

1. Check that the place is empty or holds our own result, and overlaps no input.
2. Claim it. If two commands write at once, the later one publishes and the earlier one fails.
3. Stage the new files where readers do not look.
4. Commit them in one step. A reader gets the earlier result or the new one.
5. Repair: finish a commit that was stopped, or drop what was not committed.
"""

from dien_batch.output._claim import Claim
from dien_batch.output._file import OutputFile
from dien_batch.output._folder import LOST_AND_FOUND, OutputFolder
from dien_batch.output._inputs import InputTable
from dien_batch.output._model import ModelWriter, writing_model
