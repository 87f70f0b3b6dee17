"""Finds stop strings in text that arrives in pieces, and lets no part of one through."""


class StopMatcher:
    def __init__(self, stops: tuple[str, ...], keep: bool = False) -> None:
        """With `keep`, the text ends just after the first stop to be completed, and nothing is held back."""
        self._stops = stops
        self._first_characters = {stop[0] for stop in stops}
        self._keep = keep
        self._held = ""
        self._partials = [0] * len(stops)  # how much of each stop the text ends with
        self.stopped = False

    def push(self, text: str, may_stop: bool = True) -> str:
        """Returns the text that is now known to come before any stop."""
        if not self._held and self._first_characters.isdisjoint(text):
            return text
        already_searched = len(self._held)
        text = self._held + text
        if may_stop:
            # Only matches that end in the new text count: earlier ones came when stopping was not allowed.
            found = (
                (text.find(stop, max(0, already_searched - len(stop) + 1)), stop) for stop in self._stops
            )
            ends = [start + len(stop) * self._keep for start, stop in found if start >= 0]
            if ends:
                self.stopped = True
                self._held = ""
                return text[already_searched * self._keep : min(ends)]
        self._partials = [
            _partial(text, stop, already_searched - before)
            for stop, before in zip(self._stops, self._partials, strict=True)
        ]
        safe = len(text) - max(self._partials, default=0)
        self._held = text[safe:]
        return text[already_searched:] if self._keep else text[:safe]

    def flush(self) -> str:
        """Releases the tail that looked like the start of a stop."""
        held, self._held = self._held, ""
        return "" if self._keep else held


def _partial(text: str, stop: str, earliest: int) -> int:
    """Returns the length of the longest suffix of `text[earliest:]` that is a proper prefix of `stop`."""
    start = text.find(stop[0], max(earliest, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) - start if start >= 0 else 0
