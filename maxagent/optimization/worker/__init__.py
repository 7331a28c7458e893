"""What runs in the optimizer's child processes.

    on_device.py     the children that drive an accelerator. All others import the user's model, and are confined
    profiler.py      the children that profile. instrumentation.py puts probes into the model, probes.py records its
                     regions, within side_effects.py, and hot_spots.py chooses among them
    coverage.py      the sizes that a hot spot's kernel may take. resizing.py traces the model at others, and
                     equivalence.py runs those traces
    workloads.py     a hot spot as a workload, whose inputs draws.py writes
    training.py      the training step
    patch_check.py   the children that check a patch, with comparison.py and auditing.py
    breakdown.py     a program's time by operation. operations.py reads those from compiled HLO
    programs.py      handing a traced model to a device
    loading.py       building a subject, and failures.py saying why that did not work

Of other parts' workers, they use only each one's `public` module and the drafter's exports.
"""
