"""The rules of correctness, which run no child: what a kernel file may hold, and when two results are the same."""
