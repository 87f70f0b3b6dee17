"""A BERT-family encoder that turns texts into vectors, as sentence-transformers or BERT's pooler does."""

import hashlib
import math
from typing import NamedTuple

import torch
import transformers
from tokenizers import normalizers
from torch import Tensor, nn

from gpt2_serve import __version__
from gpt2_serve.errors import InternalError, InvalidRequest, ServeError, StartupError
from gpt2_serve.flows.embed import EmbedBatch, EmbedderInfo, Embedding, PoolingConfig, too_long
from gpt2_serve.model_files import digest
from gpt2_serve.services.hosted.pretrained import PROBE, load_pretrained, most_tokens, place
from gpt2_serve.services.hosted.runner import Row
from gpt2_serve.services.hosted.sentence_files import read_sentence_files


class Text(NamedTuple):
    ids: list[int]
    whole_tokens: int
    recipe: PoolingConfig


class Encoder:
    def __init__(self, source: str, on_gpu: bool = False) -> None:
        sentence = read_sentence_files(source)
        pretrained = load_pretrained(sentence.encoder, None, transformers.AutoModel, may_lack="pooler.")
        self._model, self._tokenizer = pretrained.model, pretrained.encoder
        if self._model.config.is_encoder_decoder:
            raise StartupError(f"it is a {type(self._model).__name__}, and not an encoder alone")
        self._dense, self._prompt = sentence.dense, sentence.prompt
        if sentence.lower_case:
            steps = (normalizers.Lowercase(), self._tokenizer.normalizer)
            self._tokenizer.normalizer = normalizers.Sequence([step for step in steps if step is not None])
        special = self._tokenizer.encode(PROBE).special_tokens_mask
        self._opening, self._closing = special.index(0), special[::-1].index(0)
        self._keeps_end = pretrained.tokenizer.truncation_side == "left"

        runner = place(pretrained, on_gpu, self._dense)
        self._device, self.batches, self.turn_tokens = runner.device, runner.batches, runner.turn_tokens
        self._max_tokens = most_tokens(pretrained, sentence.max_tokens)
        has_pooler = getattr(self._model, "pooler", None) is not None and not pretrained.missing
        usable = sentence.recipe
        if "pooler" in usable.pooling and not has_pooler:
            usable = PoolingConfig(("cls",), dense=False, normalize=False)
        (sample,) = self.run([self.row(EmbedBatch({0: PROBE}, "", usable, truncate=True), 0)])

        path = runner.kernels, str(runner.device), torch.__version__, transformers.__version__, __version__
        identity = digest([*pretrained.files, *sentence.files]), path
        self.info = EmbedderInfo(
            hashlib.sha256(repr(identity).encode()).hexdigest()[:32],
            sentence.recipe,
            len(sample.vector) // 4,
            self._max_tokens,
            has_pooler,
        )

    def row(self, order: EmbedBatch, place: int) -> Row:
        """Tokenizes one of the order's texts. Any thread may call this."""
        text, limit = order.texts[place], self._max_tokens
        (encoding,) = self._tokenizer.encode_batch_fast([self._prompt + text])  # `encode` keeps the GIL
        count = len(encoding)
        if count > limit and not order.truncate:
            raise too_long(order.param, place, text, count, limit)
        if not count:
            raise InvalidRequest(f"{order.param}[{place}] has no tokens to embed.", order.param)
        ids = encoding.ids
        if count > limit:
            kept = self._opening if self._keeps_end else limit - self._closing
            ids = ids[:kept] + ids[count - limit + kept :]
        return Row(place, len(ids), Text(ids, count, order.recipe))

    @torch.inference_mode()
    def run(self, rows: list[Row]) -> list[Embedding]:
        texts: list[Text] = [row.content for row in rows]
        ids = torch.tensor([text.ids for text in texts], device=self._device)
        output = self._model(input_ids=ids, attention_mask=torch.ones_like(ids))
        vectors = []
        for index, text in enumerate(texts):  # one by one, so that no sum's order depends on the batch
            states, recipe = output.last_hidden_state[index], text.recipe
            vector = torch.cat(
                [
                    output.pooler_output[index] if mode == "pooler" else _pool(states, mode)
                    for mode in recipe.pooling
                ]
            )
            vector = self._dense(vector) if recipe.dense else vector
            vectors.append(nn.functional.normalize(vector, dim=0) if recipe.normalize else vector)
        joined = torch.cat(vectors).cpu()
        if not joined.isfinite().all():
            raise FloatingPointError("a vector is not finite")
        return [
            Embedding(vector.numpy().astype("<f4").tobytes(), len(text.ids), text.whole_tokens)
            for vector, text in zip(joined.split([len(v) for v in vectors]), texts, strict=True)
        ]

    def failure(self, row: Row, error: Exception) -> ServeError:
        return InternalError(f"The embedding model failed on text {row.place}: {type(error).__name__}.")


def _pool(states: Tensor, mode: str) -> Tensor:
    """[T, D] to [D]"""
    match mode:
        case "cls":
            return states[0]
        case "lasttoken":
            return states[-1]
        case "max":
            return states.amax(0)
        case "weightedmean":
            weights = torch.arange(1, len(states) + 1, dtype=states.dtype, device=states.device)
            return (states * weights[:, None]).sum(0) / weights.sum()
        case "mean_sqrt_len_tokens":
            return states.sum(0) / math.sqrt(len(states))
        case _:
            return states.sum(0) / len(states)
