"""Trains a tiny random GPT-2 with TRL's GRPO, on rollouts from `LLM`. It learns to write digits.

    pip install trl
    python examples/grpo.py

For a real model, give `train` one from `AutoModelForCausalLM`, with its tokenizer and a lower learning rate.
"""

import os

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # which TRL follows too. It is read at import

import random
import string
import tempfile
from typing import Any

from datasets import Dataset
from transformers import GPT2Config, GPT2LMHeadModel, GPT2Tokenizer, set_seed
from trl import GRPOConfig, GRPOTrainer

from gpt2_serve import LLM


def share_of_digits(completions: list[str], **_: Any) -> list[float]:
    return [sum(map(str.isdigit, text)) / max(len(text), 1) for text in completions]


def train(model: Any, tokenizer: Any, steps: int = 15, learning_rate: float = 0.01) -> list[float]:
    """Returns each step's mean reward."""

    def rollouts(prompts: list[str], trainer: Any) -> dict[str, Any]:
        llm.load_weights(trainer.model)
        choices: list[Any] = llm.generate(
            prompts,
            # TRL repeats each prompt to make a group. With one seed for all, a group's texts would be equal.
            seed=[random.getrandbits(63) for _ in prompts],
            max_tokens=trainer.args.max_completion_length,
            temperature=trainer.args.temperature,
            logprobs=0,
            logprobs_mode="processed_logprobs",  # those of the policy that sampled, with its temperature
            return_token_ids=True,
        )
        return {
            "prompt_ids": [choice.prompt_token_ids for choice in choices],
            "completion_ids": [choice.token_ids for choice in choices],
            "logprobs": [choice.logprobs.token_logprobs for choice in choices],
        }

    with LLM(model, tokenizer=tokenizer) as llm, tempfile.TemporaryDirectory() as folder:
        config = GRPOConfig(
            folder,
            max_steps=steps,
            learning_rate=learning_rate,
            per_device_train_batch_size=32,
            num_generations=8,
            max_completion_length=8,
            temperature=0.8,
            disable_dropout=True,  # so that the trainer's policy is the one that sampled
            use_cpu=True,
            bf16=False,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
        )
        trainer = GRPOTrainer(
            model,
            share_of_digits,
            config,
            train_dataset=Dataset.from_dict({"prompt": ["count", "digits", "number", "year"]}),
            processing_class=tokenizer,
            rollout_func=rollouts,
        )
        trainer.train()
    return [entry["reward"] for entry in trainer.state.log_history if "reward" in entry]


def tiny_gpt2() -> tuple[Any, Any]:
    """Returns a random model, and a tokenizer with a token for each letter and digit."""
    set_seed(0)
    tokens = ["<|endoftext|>", *string.ascii_lowercase, *string.digits]
    tokenizer = GPT2Tokenizer({token: id for id, token in enumerate(tokens)}, [], pad_token=tokens[0])
    shape = {"vocab_size": len(tokens), "n_positions": 32, "n_embd": 32, "n_layer": 2, "n_head": 2}
    return GPT2LMHeadModel(GPT2Config(**shape, bos_token_id=0, eos_token_id=0)), tokenizer


if __name__ == "__main__":
    rewards = train(*tiny_gpt2())
    print(f"The mean reward went from {rewards[0]:.2f} to {rewards[-1]:.2f}.")
