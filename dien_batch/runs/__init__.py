"""A run, which is a trained model as it is stored: building, loading, saving and scoring one."""

from dien_batch.manifests import Epoch, RunManifest
from dien_batch.runs._engine import TorchEngine
from dien_batch.runs._network import Network, build_model, find_network
from dien_batch.runs._run import Run, item_vectors, lifelike_inputs
