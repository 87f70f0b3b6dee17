"""The text that a benchmark is given on its command line, as tokens or as paragraphs."""

import argparse
from pathlib import Path


def parser_with_text(description: str | None) -> argparse.ArgumentParser:
    arguments = argparse.ArgumentParser(description=description)
    arguments.add_argument("text", type=Path, help="a long English text, such as WikiText-2's test split")
    arguments.add_argument("--model", default="openai-community/gpt2")
    return arguments


def read_tokens(path: Path, model: str, count: int) -> list[int]:
    from gpt2_serve.text.vocabulary import load_vocabulary  # benchmarks.features must not import the package

    text = path.read_text(encoding="utf-8-sig")[: 10 * count]
    ids: list[int] = load_vocabulary(model).tokenizer.encode(text).ids
    if len(ids) < count:
        raise SystemExit(f"{path} has {len(ids)} tokens, and this benchmark needs {count}")
    return ids[:count]


def read_paragraphs(path: Path, count: int, least_words: int) -> list[str]:
    """Returns the first distinct lines that are long enough."""
    lines = dict.fromkeys(line.strip() for line in path.read_text(encoding="utf-8-sig").splitlines())
    found = [line for line in lines if len(line.split()) >= least_words]
    if len(found) < count:
        raise SystemExit(
            f"{path} has {len(found)} lines of {least_words} words or more, and {count} are needed"
        )
    return found[:count]
