"""The embedder and the pipeline on this machine's device, with a padded batch as a card takes it."""

import contextlib
import importlib.util
import string
import sys
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from tests.cuda import DEVICE

# A bare CUDA image lacks the server's libraries. These modules need them, and the models do not.
if not all(map(importlib.util.find_spec, ("pydantic_settings", "more_itertools"))):
    for name in ("gpt2_serve.settings", "gpt2_serve.core.forward", "more_itertools"):
        sys.modules[name] = mock.MagicMock()

from gpt2_serve.messages import EmbedBatch
from gpt2_serve.services.hosted.runner import TokenizedInput
from gpt2_serve.services.hosted.tasks import TextClassification

TEXTS = ["a b c", "d", "e f g h i j k l"]


def save_bert(kind, folder):
    """Saves a random model, with a tokenizer of letters. Returns both."""
    ids = {token: i for i, token in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", *string.ascii_lowercase])}
    backend = Tokenizer(models.WordLevel(ids, "[UNK]"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    backend.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="[PAD]")
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "num_attention_heads": 2, "num_hidden_layers": 2, "intermediate_size": 128}
    model = kind(transformers.BertConfig(vocab_size=len(ids), initializer_range=0.2, **sizes)).eval()
    for part in (model, tokenizer):
        part.save_pretrained(folder)
    return model, tokenizer


def test_the_embedder_gives_transformers_vectors(tmp_path):
    pytest.importorskip("sentence_transformers")
    from gpt2_serve.services.hosted.encoder import SentenceEncoder

    model, tokenizer = save_bert(transformers.BertModel, tmp_path)
    with contextlib.closing(SentenceEncoder(str(tmp_path), DEVICE.type == "cuda")) as encoder:
        batch = EmbedBatch(dict(enumerate(TEXTS)), "inputs", encoder.info.pooling, truncate=False)
        found = encoder.run([encoder.tokenize(batch, index) for index in batch.texts])
    for text, embedding in zip(TEXTS, found, strict=True):
        expected = model(**tokenizer(text, return_tensors="pt")).pooler_output[0].tolist()
        assert np.frombuffer(embedding.vector, "<f4") == pytest.approx(expected, abs=1e-4)


def test_the_pipeline_gives_transformers_labels(tmp_path):
    model, tokenizer = save_bert(transformers.BertForSequenceClassification, tmp_path)
    name = "text-classification"
    with contextlib.closing(TextClassification(name, str(tmp_path), None, DEVICE.type == "cuda")) as task:
        call = task.prepare({})
        rows = [row for index, text in enumerate(TEXTS) for row in task.rows(text, index, call)]
        found = task.run([TokenizedInput(row.input_index, row.num_tokens, row) for row in rows])
    expected = transformers.pipeline(name, model, tokenizer=tokenizer, device="cpu")(TEXTS)
    assert found == [each | {"score": pytest.approx(each["score"], abs=1e-4)} for each in expected]
