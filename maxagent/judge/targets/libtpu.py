"""What maxagent's own process must know of libtpu: whether it is there, and how to start a child that uses it."""

import importlib.util

from maxagent.judge.protocol.files import DUMP_FOLDER

# The folder is relative, since libtpu splits its flags at spaces. Unfiltered, one kernel dumps 50 MB.
_DUMP_FLAGS = (
    f"--xla_jf_dump_to={DUMP_FOLDER} --xla_jf_dump_llo_text=true --xla_mosaic_enable_llo_source_annotations=true "
    "--xla_jf_dump_llo_pass_label_regex=final_bundles|final_hlo-static"
)
ENVIRONMENT = {
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    "TPU_ACCELERATOR_TYPE": "v6e-1",  # Only quiets start-up; the topology decides the chip.
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_LOG_DIR": ".",
    "LIBTPU_INIT_ARGS": _DUMP_FLAGS,
}


def is_installed() -> bool:
    """Whether libtpu can be imported. It is not imported here, since that would take hold of a TPU."""
    return importlib.util.find_spec("libtpu") is not None
