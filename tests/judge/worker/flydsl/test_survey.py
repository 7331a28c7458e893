"""Telling whether a program at a reduced shape is the same kernel as at the full one."""

from types import SimpleNamespace

from maxagent.judge.protocol.arrays import ArraySpec
from maxagent.judge.protocol.flydsl_program import Address, FlydslProgram
from maxagent.judge.protocol.task import Signature
from maxagent.judge.worker.flydsl import ir
from maxagent.judge.worker.flydsl.survey import summarise_survey


def test_a_kernel_that_waits_for_less_at_the_full_shape_is_another_kernel():
    def summary(left):
        wait = ir.Operation("rocdl.s.waitcnt", (), (), (), (), {"bitfield": f"{left} : i32"}, (), 0)
        module = ir.Module(ir.Block((), (), ()), {"kernel": ir.Block((), (), (wait,))}, {})
        program = FlydslProgram(buffers=[4], steps=[], outputs=[Address(buffer=0)])
        signature = Signature(inputs=[], static_inputs={}, outputs=[ArraySpec(shape=(1,), dtype="float32")])
        return summarise_survey(program, [module], SimpleNamespace(tallies=[]), signature)

    assert summary(0).speaks_for(summary(0)) and not summary(0).speaks_for(summary(4))
