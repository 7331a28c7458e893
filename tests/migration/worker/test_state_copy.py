"""Running a PyTorch model on a copy of its state."""

import torch

from maxagent.migration.worker.torch.state import StateCopy


def test_a_run_on_a_cast_copy_starts_from_the_earlier_state_and_leaves_no_trace():
    model = torch.nn.BatchNorm1d(2, momentum=1)
    earlier = StateCopy(model, torch.Tensor.bfloat16, lambda buffer: buffer.bfloat16() if buffer.ndim else buffer)
    model(torch.ones(3, 2))
    with earlier.in_use():
        assert (model.running_mean.tolist(), model.weight.dtype) == ([0, 0], torch.bfloat16)
        model(torch.full((3, 2), 5.0).bfloat16())
    assert (model.running_mean.tolist(), model.weight.dtype) == ([1, 1], torch.float32)
