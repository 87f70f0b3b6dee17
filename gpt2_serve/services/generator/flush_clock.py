"""Decides how often streams are sent their text: as often as the load allows.

A message costs the generator, the ingress and the proxy most of a millisecond between them, however little
it holds. All streams are flushed together, so that their messages disturb the engine only once.
"""

import math

SECONDS_PER_MESSAGE = 0.002  # so all streams together get up to 500 messages a second
LONGEST_HOLD_S = 0.15
STEPS_ON_SHARED_CORES = 16  # between flushes, where a message takes its time from the model
# Waking the event loop makes the two threads trade the GIL many times. So under load, first and last messages
# gather a little too.
WAKE_SECONDS_PER_SEQUENCE, LONGEST_WAKE_S = 25e-6, 0.006


class FlushClock:
    def __init__(self, shares_cores: bool) -> None:
        self._least_steps = STEPS_ON_SHARED_CORES if shares_cores else 1
        self._woke_at = -math.inf
        self.restart(0.0)

    def restart(self, now: float) -> None:
        """Starts the hold again, as when the first stream begins."""
        self._flushed_at = self._stepped_at = now
        self._steps = 0

    def is_due(self, now: float, num_streams: int) -> bool:
        """Call it after each step. A flush falls after the step that ends nearest to its time."""
        slack, self._stepped_at = (now - self._stepped_at) / 2, now
        self._steps += 1
        hold_s = LONGEST_HOLD_S
        if self._steps >= self._least_steps:
            hold_s = min(num_streams * SECONDS_PER_MESSAGE, LONGEST_HOLD_S)
        if now + slack < self._flushed_at + hold_s:
            return False
        self._flushed_at, self._steps = max(self._flushed_at + hold_s, now - slack), 0
        return True

    def may_wake(self, now: float, num_sequences: int) -> bool:
        """Returns whether to hand over the messages that are ready. With no sequence left, it always is."""
        if now < self._woke_at + min(num_sequences * WAKE_SECONDS_PER_SEQUENCE, LONGEST_WAKE_S):
            return False
        self._woke_at = now
        return True
