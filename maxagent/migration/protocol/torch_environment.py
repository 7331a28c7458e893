"""The environment variables of every child that runs the original. PyTorch reads them as it is imported."""

TORCH_ENVIRONMENT = {
    # TorchScript would compile the source as it is on disk, where nothing observes it.
    "PYTORCH_JIT": "0",
    "TORCHDYNAMO_DISABLE": "1",
    # Python runs between any two of a trial's operations, and threads that spin meanwhile take a core each.
    "OMP_WAIT_POLICY": "PASSIVE",
    "THP_MEM_ALLOC_ENABLE": "1",  # Large tensors come and go, and would each be faulted in page by page.
}
