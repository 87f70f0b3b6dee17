"""Makes a request's choices: their sequences, with stop tokens, logits processors and beam searches."""

from collections.abc import Callable
from functools import partial

from gpt2_serve.engine.beam_search import BeamSearch
from gpt2_serve.engine.processors import LogitsProcessor, MaskWork, processors_for
from gpt2_serve.engine.sequence import Priority, Sequence
from gpt2_serve.messages import Generation, ModelInfo
from gpt2_serve.sampling_params import SamplingParams
from gpt2_serve.services.generator.choice import Choice
from gpt2_serve.text.detokenizing import Spacing
from gpt2_serve.text.token_bytes import TokenBytes

GrammarFor = Callable[[int, frozenset[int]], LogitsProcessor]  # takes a prompt's length and the stop ids


def choices_of(
    generation: Generation, info: ModelInfo, tokens: TokenBytes, grammar_for: GrammarFor | None = None
) -> list[Choice]:
    """Returns the choices that have yet to finish."""
    params, choices = generation.params, []
    if params.stop and not tokens.is_byte_level:
        spellings = (each for stop in params.stop for each in tokens.spellings(stop))
        params = params.changed(stop=tuple(dict.fromkeys(spellings)))
    end_ids = frozenset(params.eos_token_id) or info.stop_ids
    stop_ids = frozenset(params.stop_token_ids) | (frozenset() if params.ignore_eos else end_ids)
    unwritten = _unwritten_ids(params, stop_ids, info.special_ids)
    shared = processors_for(params, end_ids, info.vocab_size)
    num_delivered = sum(len(ids or ()) for ids in generation.delivered or ())
    mask_work = MaskWork(params.constraint.param, num_masks=num_delivered) if params.constraint else None
    # Candidates are ranked by their log-probabilities, even if none are reported.
    scored = params.reports_logprobs or params.ranked
    num_top = max(params.logprobs or 0, params.prompt_logprobs or 0) if scored else None
    for index in range(len(generation.prompts) * params.num_candidates):
        delivered = generation.delivered[index] if generation.delivered else ()
        if delivered is None:
            continue
        prompt = generation.prompts[index // params.num_candidates]
        length = len(prompt.ids)
        scores_prompt = params.prompt_logprobs is not None or (prompt.echo and params.logprobs is not None)
        sequence = Sequence(
            list(prompt.ids),
            params.most_tokens(length),
            params,
            prompt.seed,
            choice=index % params.num_candidates,
            stop_ids=stop_ids,
            min_tokens=params.fewest_tokens(length),
            logprobs=num_top,
            score_prompt=scores_prompt and not delivered,
            detailed=params.prompt_logprobs is not None,
            priority=Priority.QUEUED if generation.background else Priority.LIVE,
            cache_salt=generation.cache_salt,
            processors=(*shared, grammar_for(length, stop_ids)) if grammar_for else shared,
            mask_work=mask_work,
            # A grammar's limits count its work so far, which drafts would make depend on the load.
            may_draft=not grammar_for,
        )
        sequence.tokens += delivered
        spacing = None if tokens.is_byte_level else Spacing(tokens, () if prompt.echo else prompt.ids)
        choices.append(Choice(index, sequence, prompt.echo, unwritten, tokens, spacing))

    if params.num_beams > 1:
        stops = tuple(stop.encode() for stop in params.stop)
        for first in range(0, len(choices), params.n):
            sequences = [choice.sequence for choice in choices[first : first + params.n]]
            prompt_ids = tuple(sequences[0].tokens[: sequences[0].num_prompt])
            has_stop = partial(_completes_a_stop, stops, unwritten, tokens, prompt_ids) if stops else None
            BeamSearch(sequences, has_stop)
    return choices


def _unwritten_ids(
    params: SamplingParams, stop_ids: frozenset[int], special: frozenset[int]
) -> frozenset[int]:
    """Returns the ids that add no text when they are generated."""
    if params.constraint:  # the text must be the match alone
        unwritten = stop_ids
    elif params.include_stop_str_in_output:
        unwritten = frozenset()
    else:  # a plain word that stands in for the end-of-text token is in transformers' text
        unwritten = stop_ids - (frozenset(params.eos_token_id) - special)
    return unwritten | special if params.skip_special_tokens else unwritten


def _completes_a_stop(
    stops: tuple[bytes, ...],
    unwritten: frozenset[int],
    tokens: TokenBytes,
    prompt: tuple[int, ...],
    generated: list[int],
) -> bool:
    if generated[-1] in unwritten:
        return False
    written, longest = [token for token in generated if token not in unwritten], max(map(len, stops))
    if tokens.is_byte_level:
        text, last = tokens.join(written[-longest:]), tokens[generated[-1]]
    else:  # one token more is read, for the space of the next
        parts = list(map(Spacing(tokens, prompt).write, written[-longest - 1 :]))
        text, last = b"".join(parts), parts[-1]
    before = len(text) - len(last)
    return any(stop in text[max(before - len(stop) + 1, 0) :] for stop in stops)
