"""Finds a model's files and reads all but its weights, so that most faults show before it needs memory."""

from typing import TYPE_CHECKING, NamedTuple

from gpt2_serve.errors import StartupError
from gpt2_serve.messages import ChatTemplate
from gpt2_serve.models import model_files
from gpt2_serve.models.checkpoint import Checkpoint, check_configs, read_checkpoint
from gpt2_serve.models.saved_model import SavedModel
from gpt2_serve.models.spec import saved_model, tokenizer_source
from gpt2_serve.models.weight_files import check_weight_file
from gpt2_serve.text.chat_files import load_chat_template
from gpt2_serve.text.files import local_files
from gpt2_serve.text.vocabulary import Vocabulary, load_vocabulary

if TYPE_CHECKING:  # it needs pydantic, and `scripts/check-gpu` runs this without
    from gpt2_serve.settings import Settings


class OpenedModel(NamedTuple):
    checkpoint: Checkpoint
    vocabulary: Vocabulary
    template: ChatTemplate

    def digest(self) -> str:
        """Hashes the weights and the tokenizer. Queued work is stored under it, so it must never change."""
        files = (*self.checkpoint.files, *self.vocabulary.files)
        with self.checkpoint.versions.unchanged(files):
            return model_files.digest(files)


def open_model(settings: "Settings") -> OpenedModel:
    model = saved_model(settings)
    with model.versions.unchanged():
        checkpoint = read_checkpoint(model, settings.max_model_len)
        vocabulary, template = _open_tokenizer(settings, model)
    size = checkpoint.config.vocab_size
    # Any run's meta.pkl may lie near a checkpoint, so only one that is named may leave ids as padding.
    fits = vocabulary.size <= size if settings.tokenizer else vocabulary.size == size
    if vocabulary.files[0].suffix == ".pkl" and not fits:
        raise StartupError(
            f"{vocabulary.files[0]} has {vocabulary.size} characters, but model {settings.model!r} has "
            f"{size}: name the meta.pkl that it was trained with, with --tokenizer"
        )
    return OpenedModel(checkpoint, vocabulary, template)


def prefetch(settings: "Settings") -> None:
    """Downloads the default model's files, and raises for the faults that show without PyTorch."""
    model = saved_model(settings)
    check_configs(model)
    if model.commit:  # its weights take long to download
        _open_tokenizer(settings, model)
    files = (*model.weights, *(model.base.weights if model.base else ()))
    if all(check_weight_file(path) == "safetensors" for path in files):
        read_checkpoint(model, settings.max_model_len)
    if not model.commit:
        _open_tokenizer(settings, model)


def _open_tokenizer(settings: "Settings", model: SavedModel) -> tuple[Vocabulary, ChatTemplate]:
    source, revision = tokenizer_source(settings, model)
    model.versions.note(local_files(source))
    vocabulary = load_vocabulary(source, revision)
    return vocabulary, load_chat_template(settings.chat_template, source, vocabulary)
