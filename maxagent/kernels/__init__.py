"""Workloads, their seed kernels, the drafter, knobs and the hardware table. Nothing here runs a kernel."""
