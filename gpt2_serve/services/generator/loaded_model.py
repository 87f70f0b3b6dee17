"""A model that has been loaded: its engine, its description, and the streams of its requests."""

from typing import TYPE_CHECKING

from gpt2_serve.engine.engine import Engine
from gpt2_serve.messages import Generation, ModelInfo, Scoring, StatesQuery
from gpt2_serve.sampling_params import Constraint
from gpt2_serve.services.generator.pooled_text import PooledText
from gpt2_serve.services.generator.request import GrammarFor, choices_of
from gpt2_serve.services.generator.scoring_window import ScoringWindow
from gpt2_serve.services.generator.stream import Stream
from gpt2_serve.text.token_bytes import TokenBytes
from gpt2_serve.text.vocabulary import Vocabulary

if TYPE_CHECKING:  # these need llguidance and Numba, and `scripts/check-gpu` runs this without
    from gpt2_serve.engine.kernels.cpu.weights import Weights
    from gpt2_serve.services.generator.grammars import Grammars


class LoadedModel:
    def __init__(self, engine: Engine, info: ModelInfo, vocabulary: Vocabulary, tokens: TokenBytes) -> None:
        self.engine, self.info, self.vocabulary = engine, info, vocabulary
        self._tokens = tokens
        self._grammars: Grammars | None = None

    @property
    def weights(self) -> "Weights | None":
        """The weights, if they can be swapped to disk, as only those of the CPU's own kernels can."""
        commands = getattr(self.engine.kernels, "commands", None)
        return commands.weights if commands else None

    async def compile(self, constraint: Constraint, owner: str, timeout_s: float) -> GrammarFor:
        """Compiles a grammar on another thread, for `open`. Raises if it is bad."""
        from gpt2_serve.services.generator.grammars import Grammars

        if not self._grammars:
            self._grammars = Grammars(self._tokens, self.info, timeout_s)
        return await self._grammars.compile(constraint, owner)

    def open(self, generation: Generation, incremental: bool, grammar: GrammarFor | None = None) -> Stream:
        """Makes a request's stream. Nothing runs until it is admitted, and it must always be closed."""
        choices = choices_of(generation, self.info, self._tokens, grammar)
        return Stream(self.engine, choices, incremental, accepted=bool(generation.delivered))

    def open_scoring(self, scoring: Scoring) -> tuple[Stream, list[ScoringWindow]]:
        """As `open`. When the stream has ended, the windows hold their scores."""
        windows = [
            ScoringWindow(i, scoring, self.engine.scorer.word_starts) for i in range(len(scoring.windows))
        ]
        return Stream(self.engine, windows, incremental=False, accepted=scoring.accepted), windows

    def open_states(self, query: StatesQuery) -> tuple[Stream, list[PooledText]]:
        """As `open`. When the stream has ended, the texts hold their hidden states."""
        texts = [PooledText(i, query) for i in range(len(query.texts))]
        return Stream(self.engine, texts, incremental=False, accepted=query.accepted), texts

    def clear_caches(self) -> None:
        """Frees the KV cache and the grammars of a model that has no request."""
        self._close_grammars()
        self.engine.scheduler.pool.clear()
        self.engine.release_memory()

    def close(self) -> None:
        self._close_grammars()
        self.engine.close()

    def _close_grammars(self) -> None:
        if self._grammars:
            self._grammars.close()
            self._grammars = None
