"""What a user would otherwise run, on its defaults and as people write it."""

import contextlib
import importlib.util
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from more_itertools import chunked

from benchmarks.features.jobs import CHAT_TEMPLATE, EMBEDDING_MODEL, Answers, Contender, Job, conversation
from benchmarks.features.worker import Run, in_own_process

GENERATED_AT_ONCE, SCORED_AT_ONCE = 32, 16


def prompts_of(job: Job, tokenizer: Any) -> list[str]:
    if job.method == "score":
        return [tokenizer.bos_token + text for text in job.texts]
    if job.method == "chat":
        render = partial(tokenizer.apply_chat_template, chat_template=CHAT_TEMPLATE, tokenize=False)
        return [render(conversation(text)) for text in job.texts]
    return job.texts


class Transformers:
    """Takes the texts in order, in batches that are padded to their longest."""

    def __init__(self, model: str) -> None:
        from transformers import AutoModelForCausalLM, AutoTokenizer

        self.model = AutoModelForCausalLM.from_pretrained(model)
        self.tokenizer = AutoTokenizer.from_pretrained(model)
        self.tokenizer.pad_token = self.tokenizer.eos_token
        self._grammar_tokenizer: Any = None

    def __call__(self, job: Job) -> Answers:
        prompts = prompts_of(job, self.tokenizer)
        if job.method == "score":
            return [total for batch in chunked(prompts, SCORED_AT_ONCE) for total in self._score(batch)]
        batches = chunked(prompts, GENERATED_AT_ONCE)
        return [text for batch in batches for text in self._generate(batch, job.options)]

    def _score(self, texts: list[str]) -> Answers:
        import torch

        batch = self.tokenizer(texts, padding=True, return_tensors="pt")
        with torch.inference_mode():
            logits = self.model(**batch, use_cache=False).logits[:, :-1]
        chosen = logits.gather(2, batch.input_ids[:, 1:, None])[..., 0] - logits.logsumexp(dim=2)
        return list((chosen * batch.attention_mask[:, 1:]).sum(dim=1).tolist())

    def _generate(self, prompts: list[str], options: dict[str, Any]) -> Answers:
        batch = self.tokenizer(prompts, padding=True, padding_side="left", return_tensors="pt")
        regex = options.get("guided_regex")
        extra = {"logits_processor": [self._masks(regex, len(prompts))]} if regex else {"eos_token_id": None}
        output = self.model.generate(
            **batch,
            **extra,
            max_new_tokens=options["max_tokens"],
            num_beams=options.get("num_beams", 1),
            pad_token_id=self.tokenizer.pad_token_id,
        )
        new = output[:, batch.input_ids.shape[1] :]
        return list(self.tokenizer.batch_decode(new, skip_special_tokens=bool(regex)))

    def _masks(self, regex: str, rows: int) -> Callable[[Any, Any], Any]:
        """Returns a logits processor. transformers has no constraints, so llguidance supplies them."""
        import llguidance.hf
        import llguidance.numpy

        self._grammar_tokenizer = self._grammar_tokenizer or llguidance.hf.from_tokenizer(self.tokenizer)
        first = llguidance.LLMatcher(self._grammar_tokenizer, llguidance.LLMatcher.grammar_from_regex(regex))
        matchers, started = [first.deep_copy() for _ in range(rows)], False
        masks = llguidance.numpy.allocate_token_bitmask(rows, self.model.config.vocab_size)

        def process(ids: Any, scores: Any) -> Any:
            nonlocal started
            for row, matcher in enumerate(matchers):
                if started and not matcher.is_stopped():
                    matcher.consume_token(int(ids[row, -1]))
                llguidance.numpy.fill_next_token_bitmask(matcher, masks, row)
            started = True
            llguidance.numpy.apply_token_bitmask_inplace(scores.numpy(), masks)
            return scores

        return process


def load_ctranslate2(folder: str) -> Run:
    import ctranslate2
    from transformers import AutoTokenizer

    generator, tokenizer = ctranslate2.Generator(f"{folder}/converted"), AutoTokenizer.from_pretrained(folder)

    def run(job: Job) -> Answers:
        prompts = [tokenizer.tokenize(prompt) for prompt in prompts_of(job, tokenizer)]
        if job.method == "score":
            return [
                sum(each.log_probs) for each in generator.score_batch(prompts, max_batch_size=SCORED_AT_ONCE)
            ]
        results = generator.generate_batch(
            prompts,
            max_batch_size=GENERATED_AT_ONCE,
            max_length=job.options["max_tokens"],
            beam_size=job.options.get("num_beams", 1),
            end_token=[],
            include_prompt_in_result=False,  # or it reads the prompt a token at a time
        )
        return [tokenizer.decode(result.sequences_ids[0]) for result in results]

    return run


def convert_for_ctranslate2(model: str, folder: str) -> None:
    import ctranslate2
    from transformers import AutoModelForCausalLM, AutoTokenizer

    for kind in (AutoModelForCausalLM, AutoTokenizer):
        kind.from_pretrained(model).save_pretrained(folder)
    ctranslate2.converters.TransformersConverter(folder).convert(f"{folder}/converted")


def load_sentence_transformers(model: str) -> Run:
    from sentence_transformers import SentenceTransformer

    encoder = SentenceTransformer(EMBEDDING_MODEL, device="cpu")
    return lambda job: list(encoder.encode(job.texts))


class Library(NamedTuple):
    module: str
    load: Callable[[str], Run]
    features: tuple[str, ...]
    convert: Callable[[str, str], None] | None = None  # a model into a folder, which is then loaded


UNCONSTRAINED = "stream", "generate", "beams", "chat", "score"
LIBRARIES = {
    "transformers": Library("transformers", Transformers, (*UNCONSTRAINED, "constrained")),
    "CTranslate2": Library("ctranslate2", load_ctranslate2, UNCONSTRAINED, convert_for_ctranslate2),
    "sentence-transformers": Library("sentence_transformers", load_sentence_transformers, ("embed",)),
}


def installed(name: str) -> bool:
    return importlib.util.find_spec(LIBRARIES[name].module) is not None


@contextlib.contextmanager
def running(name: str, model: str, starts: int) -> Iterator[tuple[Contender, float]]:
    """Yields a library, and the least seconds that a new process took to import it and load the model."""
    library, seconds = LIBRARIES[name], []
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as process:
        if library.convert:
            library.convert(model, folder)
        for _ in range(starts):
            process.close()
            began = time.perf_counter()
            load = partial(library.load, folder if library.convert else model)
            run = process.enter_context(in_own_process(load))
            seconds.append(time.perf_counter() - began)
        yield Contender(name, run, lambda job: job.feature in library.features), min(seconds)
