"""A stored model: loading it, saving it, and assembling one from foreign weights."""

from dien_batch.manifests import Epoch, RunManifest
from dien_batch.runs._assemble import EmbeddedField, assemble_run
from dien_batch.runs._engine import TorchEngine
from dien_batch.runs._network import Network, build_model, find_network
from dien_batch.runs._probes import lifelike_inputs
from dien_batch.runs._run import Run, item_vectors
