"""The stock lm-eval gives the same results through the server as on its own transformers backend."""

import json
from importlib.metadata import version

import pytest

from gpt2_serve.models.file_versions import digest
from tests.conftest import GPT2
from tests.engine.disk_cache import cached
from tests.models import open_checkpoint
from tests.prose import PROSE

PAIRS = [
    ("The United States of", "America"),
    ("Once upon a", "time"),
    ("Zoë ordered a café au", "lait 🙂"),
    ("", "Nothing came before."),
]
# float16 moves a token's log-probability by about 1e-3, so a perplexity that close takes dozens of rows.
WORDS = PROSE.split()
NEXT_WORDS = [(" ".join(WORDS[i : i + 8]), WORDS[i + 8]) for i in range(0, 288, 9)]
TASKS = {
    "loglikelihood": ({"doc_to_text": "{{text}}", "doc_to_target": " {{target}}"}, PAIRS + NEXT_WORDS),
    # The second is longer than one window.
    "loglikelihood_rolling": (
        {"doc_to_text": "", "doc_to_target": "{{text}}"},
        [("Hi.", ""), (PROSE * 3, "")],
    ),
    "generate_until": (
        {
            "doc_to_text": "{{text}}",
            "doc_to_target": " {{target}}",
            "generation_kwargs": {"until": ["\n", "."], "max_gen_toks": 12, "do_sample": False},
        },
        PAIRS[:3],
    ),
}


def test_each_kind_of_task_gives_the_same_results(origin, tmp_path):
    from lm_eval import simple_evaluate
    from lm_eval.tasks import TaskManager

    for kind, (fields, rows) in TASKS.items():
        data = tmp_path / f"{kind}.jsonl"
        data.write_text("".join(json.dumps({"text": text, "target": target}) + "\n" for text, target in rows))
        source = {"data_files": {"test": str(data)}, "cache_dir": str(tmp_path / "cache")}
        task = {
            "task": kind,
            "dataset_path": "json",
            "dataset_kwargs": source,
            "test_split": "test",
            "output_type": kind,
        }
        (tmp_path / f"{kind}.yaml").write_text(json.dumps(task | fields))

    def evaluate(model, arguments):
        tasks = TaskManager(include_path=str(tmp_path), include_defaults=False)
        run = simple_evaluate(
            model, arguments, list(TASKS), task_manager=tasks, device="cpu", bootstrap_iters=0
        )
        return json.dumps({part: run[part] for part in ("samples", "results")}).encode()

    url = f"{origin}/v1/completions"
    remote = f"model=gpt2,base_url={url},tokenizer_backend=remote,max_length=1024,batch_size=8"
    ours = json.loads(evaluate("local-completions", remote))
    local = f"pretrained={GPT2},dtype=float32,max_length=1022"
    versions = list(map(version, ("lm-eval", "transformers", "torch")))
    key = local, digest(open_checkpoint(GPT2).files), TASKS, versions
    theirs = json.loads(cached(key, lambda: evaluate("hf", local)))

    def answers(run, kind):
        return [sample["filtered_resps"][0] for sample in run["samples"][kind]]

    assert answers(ours, "generate_until") == answers(theirs, "generate_until")
    assert answers(ours, "loglikelihood_rolling") == pytest.approx(
        answers(theirs, "loglikelihood_rolling"), rel=1e-3
    )
    (sums, greedy), (their_sums, their_greedy) = (
        zip(*answers(run, "loglikelihood"), strict=True) for run in (ours, theirs)
    )
    assert sums == pytest.approx(their_sums, rel=1e-3, abs=1e-3)
    assert greedy == their_greedy
    assert set(greedy) == {True, False}
    for kind in TASKS:
        found, expected = (
            {name: value for name, value in run["results"][kind].items() if isinstance(value, float)}
            for run in (ours, theirs)
        )
        assert expected
        assert found == pytest.approx(expected, rel=1e-3)
