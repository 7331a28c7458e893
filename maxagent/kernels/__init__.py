"""Workloads, their seed kernels, knobs and the hardware table. Nothing here runs a kernel."""
