"""Counting the programs that XLA compiles."""

import contextlib

import jax


@contextlib.contextmanager
def counted_compilations():
    """Gives a list that gets the name of each function that is compiled in the block."""
    names = []

    def listen(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            names.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
