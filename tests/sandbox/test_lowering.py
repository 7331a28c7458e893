from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np

from maxagent.sandbox.worker.lowering import share_contexts


def context_of_a_program():
    return jax.jit(lambda x: -x).lower(np.ones(2, np.float32)).compiler_ir().context


def test_programs_share_a_context_for_a_while_and_threads_never():
    share_contexts()
    ours = [context_of_a_program() for _ in range(40)]
    with ThreadPoolExecutor(1) as thread:
        theirs = thread.submit(context_of_a_program).result()
    assert len(set(map(id, ours))) in (2, 3)
    assert all(theirs is not context for context in ours)
