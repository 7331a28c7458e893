"""FlyDSL kernels for AMD's GPUs: recording their launches, compiling them, interpreting them and estimating them."""
