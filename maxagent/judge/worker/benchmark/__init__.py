"""Measuring a program on a device, and reading the module that was compiled for it."""
