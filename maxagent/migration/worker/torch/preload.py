"""Imported once by the process that the children which run the original are forked from."""

import gc
import importlib
import os

from maxagent.migration.protocol.cases import TORCH_ENVIRONMENT

os.environ.update(TORCH_ENVIRONMENT)  # PyTorch reads these as it is imported.
importlib.import_module("maxagent.migration.worker.torch.record")
gc.freeze()  # Or each child's collector walks, and so copies, all that was imported.
