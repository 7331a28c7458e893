"""Views of tensors, which are worked out while a launcher is traced. The drafter tries them out too."""

import math
from typing import Any


class View:
    """A tensor's elements in another arrangement. Strides and the offset count elements."""

    def __init__(self, tensor: Any, shape: tuple[int, ...], strides: Any = None, offset: int = 0) -> None:
        self.tensor, self.shape, self.offset = tensor, shape, offset
        self.strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))] if strides is None else strides

    def transpose(self, *order: int) -> "View":
        shape = tuple(self.shape[axis] for axis in order)
        return View(self.tensor, shape, [self.strides[axis] for axis in order], self.offset)

    def broadcast(self, shape: tuple[int, ...], kept_axes: tuple[int, ...]) -> "View":
        kept = {
            axis: stride for axis, stride, size in zip(kept_axes, self.strides, self.shape, strict=True) if size > 1
        }
        return View(self.tensor, shape, [kept.get(axis, 0) for axis in range(len(shape))], self.offset)

    def slice(self, starts: tuple[int, ...], shape: tuple[int, ...], steps: tuple[int, ...]) -> "View":
        offset = self.offset + sum(start * stride for start, stride in zip(starts, self.strides, strict=True))
        return View(
            self.tensor, shape, [step * stride for step, stride in zip(steps, self.strides, strict=True)], offset
        )

    def reshape(self, *shape: int) -> "View":
        """Raises `ValueError` if that takes a copy."""
        axes = [(size, stride) for size, stride in zip(self.shape, self.strides, strict=True) if size > 1]
        strides: list[int] = []
        available, stride = 1, 1  # So many evenly spaced elements are not yet given to a new axis.
        for size in reversed(shape):
            while available % size:
                next_size, next_stride = axes.pop()
                if available == 1:
                    stride = next_stride
                elif next_stride != available * stride:
                    raise ValueError(f"no view has the shape {shape}")
                available *= next_size
            strides.insert(0, stride)
            available, stride = available // size, stride * size
        return View(self.tensor, shape, strides, self.offset)
