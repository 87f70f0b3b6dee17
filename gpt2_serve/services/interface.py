"""What the flows need of the services, whether they are in this process or behind Ray handles.

Each method raises only this package's errors.
"""

from collections.abc import AsyncGenerator, Awaitable, Callable, Container
from typing import Any, NamedTuple, Protocol

from gpt2_serve.messages import (
    EmbedBatch,
    EmbedderInfo,
    Embedding,
    Encoded,
    Generation,
    ModelInfo,
    ModelStatus,
    PipelineRequest,
    ScoreQuery,
    States,
    StatesQuery,
    Tokens,
    Truncation,
    Update,
    WindowScores,
)
from gpt2_serve.sampling_params import Constraint
from gpt2_serve.settings import ModelEntry


class WhichTokenizer(NamedTuple):
    model: str | None  # None is the default model
    digest: str = ""  # of the one that its generator has loaded, if that is known
    entry: ModelEntry | None = None  # where the files are, but for the default model's or the pipeline's


ChooseTokenizer = Callable[[], Awaitable[WhichTokenizer]]  # asked at each of a TokenizerService's calls


def fixed(which: WhichTokenizer) -> ChooseTokenizer:
    async def choose() -> WhichTokenizer:
        return which

    return choose


class TokenizerService(Protocol):
    async def encode(self, texts: list[str], keep: int, special: bool = True) -> list[Encoded]:
        """Counts each prompt's tokens, and returns the last `keep` of them.

        The count of a long text may stop once it is above `keep`. It is then an `AtLeast`.
        """

    async def fewest_tokens(self, text: str, limit: int) -> int:
        """Returns a lower bound on the token count of any text with this prefix. Stops above the limit."""

    async def tokenize(
        self,
        texts: list[str],
        special: bool,
        with_spans: bool,
        continuing: Container[int] = (),
        truncation: Truncation | None = None,
    ) -> list[Tokens]:
        """`special` adds any tokens that the tokenizer puts round a text. GPT-2's own puts none.

        The texts at the indices `continuing` follow others, so SentencePiece puts no space before them.
        """

    async def ids_to_tokens(self, ids: list[int]) -> list[str]:
        """The tokens as the vocabulary writes them."""

    async def token_names(self, ids: list[int]) -> list[str]:
        """The tokens as log-probabilities name them: their text, or the bytes of part of a character."""

    async def decode(self, ids: list[int], skip_special: bool, param: str) -> str:
        """Refuses an unknown id, naming `param`."""

    async def special_tokens(self) -> dict[str, str | None]:
        """By role, such as eos_token."""


class GeneratorService(Protocol):
    """One model's generator."""

    @property
    def tokenizer_digest(self) -> str:
        """That of the last description, if there has been one."""

    async def info(self, background: bool = False) -> ModelInfo:
        """Describes the model. The first call loads it. A `background` load waits longer for room."""

    async def describe(self, constraint: Constraint | None = None, owner: str = "") -> ModelInfo:
        """Describes the model without loading it, perhaps with no fingerprint. Refuses a bad constraint."""

    async def statuses(self) -> dict[str, ModelStatus]:
        """Says how each of the server's models stands in one replica. It loads none, and never waits long."""

    async def num_replicas(self) -> int:
        """Counts those that are running. Queues no work, and starts none."""

    def generate(self, generation: Generation, incremental: bool) -> AsyncGenerator[Update, None]:
        """Closing the iterator cancels the work."""

    async def score(self, scoring: ScoreQuery) -> WindowScores: ...

    async def hidden_states(self, query: StatesQuery) -> States: ...


class CacheService(Protocol):
    """Never raises: a cache that fails has missed."""

    async def get(self, keys: list[str]) -> list[bytes | None]: ...

    async def put(self, entries: dict[str, bytes]) -> None: ...


class EmbedderService(Protocol):
    async def load(self) -> EmbedderInfo:
        """Starts an embedder and loads the model, if need be, and describes it."""

    async def info(self) -> EmbedderInfo:
        """Describes the model as it was last loaded. The first call loads it."""

    async def embed(self, batch: EmbedBatch, fingerprint: str) -> list[Embedding]:
        """Returns the texts' vectors, or fails if the model no longer has that fingerprint."""


class PipelineService(Protocol):
    """Either call starts a replica if none is running, and loads the model."""

    async def config(self) -> dict[str, Any]: ...

    async def run(self, request: PipelineRequest) -> list[Any]:
        """What the pipeline makes of each input."""
