"""Counting XLA compilations."""

import contextlib

import jax.monitoring


@contextlib.contextmanager
def record_compilations():
    """Yield a list that receives the duration of each compilation."""
    durations = []

    def record_event(event, duration, **_):
        if event.endswith("backend_compile_duration"):
            durations.append(duration)

    jax.monitoring.register_event_duration_secs_listener(record_event)
    try:
        yield durations
    finally:
        jax.monitoring.unregister_event_duration_listener(record_event)
