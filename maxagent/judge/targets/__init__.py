"""The targets, with a module for each back end. `base.Target` says what the rest of maxagent asks of one.

    Target                       base.py
      AbsentChip                 absent.py    Compiled or lowered here, and checked in an interpreter.
        LoweredTpu, CompiledTpu  tpu.py
        LoweredNvidia            nvidia.py
        AbsentAmd                amd.py
      Device                     device.py    Checked and timed on the device.
        Cpu                      cpu.py
        Accelerator              device.py    Its children are not confined, and it may fail by itself.
          PresentTpu             tpu.py
          PresentNvidia          nvidia.py
          PresentAmd             amd.py
          PjrtPlugin             pjrt.py

To add a back end, write a module with its classes, like `nvidia.py`, and add a class for its chips to `Chip` in
`kernels/hardware.py`. mypy then asks for a case in `registry.py` and in `detection.py`. What it needs a child for is an
entry in `judge/entries.py`. Another chip of a known back end is only a table in `kernels/hardware.toml`.
"""
