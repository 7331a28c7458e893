"""Code that is written into workloads and kernels. It is read as text, and never imported."""
