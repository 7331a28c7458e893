"""The code that FlyDSL drafts are made of. A draft stands alone, so the definitions that it uses are copied into it.

All these modules therefore share one namespace with `kernels/workloads/amd_parts.py`.
"""
