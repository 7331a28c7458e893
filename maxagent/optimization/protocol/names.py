"""Names that both sides of the process boundary must spell alike."""

KERNELS_PACKAGE = "fast_kernels"  # What a patch adds to a model.
EMITTED_MODULES = "dispatch", "matching", "batches", "rollback"  # What that package has of `emitted/`.
STABLEHLO_FILE = "model.stablehlo.mlir"  # In the scratch folder of the child that compiles a subject.
# The stage of a device's child in which no kernel is in play, so that a failure in it is the machine's.
RUNNING_THE_ORIGINAL = "running the original model"
