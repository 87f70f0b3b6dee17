"""A target for the incremental decoder and stop strings: the chunks must join to what the whole gives."""

import contextlib

from gpt2_serve.text.detokenizing import IncrementalDecoder, StopMatcher
from tests.fuzz.targets import Target


@contextlib.contextmanager
def stops(folder):
    """An input is a line of stop strings, and then tokens. Bars come between both."""

    def check(data):
        first, _, rest = data.partition(b"\n")
        wanted = tuple(filter(None, first.decode(errors="replace").split("|")))
        tokens, decoder = rest.split(b"|"), IncrementalDecoder()
        offsets, pieces = zip(*map(decoder.push, tokens), strict=True)
        pieces = [*pieces, decoder.flush()]
        assert "".join(pieces) == b"".join(tokens).decode(errors="replace")
        assert all(0 <= at < len("".join(pieces)) for at, token in zip(offsets, tokens, strict=True) if token)
        for keep in (False, True):
            matcher, seen, sent = StopMatcher(wanted, keep), "", ""
            for piece in pieces:
                seen, sent = seen + piece, sent + matcher.push(piece)
                ends = [seen.find(stop) + len(stop) * keep for stop in wanted if stop in seen]
                assert matcher.stopped == bool(ends)
                if ends:
                    break
            assert sent + matcher.flush() == seen[: min(ends, default=None)]

    yield Target(
        check, [b"aab|ba\na|a|ca|aa|b|c", "é!|🙂\n".encode() + b"\xf0\x9f|\x99|a\xc3|\xa9|!|\xed\xa0"]
    )
