"""A device that is quick and exact, for proofs of the order of work. The real graphs and engine run on it."""

from collections import deque
from functools import partial

import numpy as np
import torch

from gpt2_serve.engine.batch import BLOCK_SIZE, SamplingBatch
from gpt2_serve.engine.kernels import torch_sampling
from gpt2_serve.engine.kernels.cuda.cards import card_for
from gpt2_serve.engine.kernels.cuda.kernels import TritonKernels

STATES = 251  # a row's state is a whole number below this, which float16 holds exactly


class ToyStream:
    """Runs its work as late as a real stream may, or else as early."""

    def __init__(self, late):
        self._late, self._queue, self._done = late, deque(), 0

    def capture(self, work):
        result = work()
        return partial(self._put, work if result is None else lambda: result.copy_(work())), result

    def copy(self, target, source):
        self._put(partial(target.copy_, source))

    def mark(self):
        return partial(self._run_until, self._done + len(self._queue))

    def drain(self):
        self.mark()()

    def _put(self, work):
        self._queue.append(work)
        if not self._late:
            self.drain()

    def _run_until(self, count):
        while self._done < count:
            self._done += 1
            self._queue.popleft()()


class ToyKernels(TritonKernels):
    """A row's logits are a hash of all the tokens before it, read from the cache as the real kernels read."""

    def __init__(self, stream):
        super().__init__("cpu", card_for((8, 0)))
        self.stream = stream
        self.eager_steps = 0

    def embedding(self, tokens, positions):
        def layer(step):
            ids = step.tokens.numpy().copy()
            fed = ids < 0
            ids[fed] = step.picked.numpy()[~ids[fed]]
            return _states((31 * ids + 7 * step.positions.numpy()) % STATES, tokens.shape[1])

        return layer

    def layer_norm(self, gain, bias, epsilon):
        return lambda x: x

    def linear(self, weight, bias, activation):
        return lambda x, residual=None, delta=None: x

    def normed_linear(self, norm, weight, bias, activation):
        return lambda x, cache=None, slots=None, delta=None: x

    def delta(self, step, target, rows=None):
        return None

    def attention(self, config, scale):
        def layer(x, step, cache, outputs=None):
            cached, out = cache.numpy()[:, 0, 0, 0], np.zeros(len(x), np.int64)
            cached[step.slots.numpy()] = x[:, 0].numpy()
            for sequence, first, count in step.tiles.tolist():
                if count:
                    at = np.arange(int(step.positions[first]) + count)
                    slots = step.tables.numpy()[sequence, at // BLOCK_SIZE] * BLOCK_SIZE + at % BLOCK_SIZE
                    out[first : first + count] = (cached[slots].astype(np.int64) * (at + 1)).cumsum()[-count:]
            return _states(out % STATES, x.shape[1])

        return layer

    def head(self, head, epsilon):
        table = 2 * torch.randn(STATES, len(head.bias), generator=torch.Generator().manual_seed(0))
        return lambda x, out=None, rows=slice(None): torch.index_select(table, 0, x[rows, 0].long(), out=out)

    def cache(self, config, num_blocks):
        return super().cache(config, num_blocks).zero_()

    def sample_on_device(self, logits, rows, vocab_size, out):
        starts, tokens, values, masks, params = (array.numpy() for array in rows)
        starts = starts[: len(logits) + 1]
        sampling = SamplingBatch(
            starts, tokens[: starts[-1]], values[: starts[-1]], masks, params[: len(logits)]
        )
        out[: len(logits)] = torch.from_numpy(torch_sampling.sample(logits[:, :vocab_size], sampling))

    def log_sum_exp(self, logits, vocab_size):
        return logits.logsumexp(dim=1, keepdim=True)

    def logprobs(self, logits, tokens, num_top, vocab_size):
        return torch_sampling.logprobs(logits, tokens, num_top)

    # What the host launches by itself runs after all that has been queued.

    def prepare(self, batch):
        self.stream.drain()
        self.eager_steps += 1
        return super().prepare(batch)

    def take(self, x, rows):
        self.stream.drain()
        return super().take(x, rows)

    def copy_blocks(self, *arguments):
        self.stream.drain()
        super().copy_blocks(*arguments)


def _states(values, width):
    return torch.from_numpy(values.astype(np.float32))[:, None].repeat(1, width)
