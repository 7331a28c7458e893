"""Attention with a backward pass of its own, so that JAX can differentiate the plain code around it.

`kernel` finds each attention, and `writer` writes its forward kernel, which also saves each row's largest score and
sum. The backward kernels are in `runtime`, and a draft gives them only what makes scores of its products.
"""
