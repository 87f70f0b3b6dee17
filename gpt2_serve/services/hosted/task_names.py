"""The tasks that /forward can run, and the model that each runs by default."""

from gpt2_serve.errors import StartupError, quote
from gpt2_serve.settings import Settings

GENERATION = "text-generation"
# transformers' own choice of a model and its revision, for each task that the Pipeline runs.
DEFAULT_MODELS = {
    "text-classification": ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "714eb0f"),
    "token-classification": ("dbmdz/bert-large-cased-finetuned-conll03-english", "4c53496"),
    "zero-shot-classification": ("facebook/bart-large-mnli", "d7645e1"),
    "fill-mask": ("distilbert/distilroberta-base", "fb53ab8"),
    "feature-extraction": ("distilbert/distilbert-base-cased", "6ea8117"),
    "table-question-answering": ("google/tapas-base-finetuned-wtq", "e3dde19"),
}
TASKS = (GENERATION, *DEFAULT_MODELS)
ALIASES = {"sentiment-analysis": "text-classification", "ner": "token-classification"}

_MEDIA_TASKS = (
    *("any-to-any", "audio-classification", "automatic-speech-recognition", "decision", "depth-estimation"),
    *("document-question-answering", "image-classification", "image-feature-extraction"),
    *("image-segmentation", "image-text-to-text", "keypoint-matching", "mask-generation", "object-detection"),
    *("video-classification", "zero-shot-audio-classification", "zero-shot-image-classification"),
    "zero-shot-object-detection",
)
_REMOVED_TASKS = (
    *("conversational", "question-answering", "summarization", "text2text-generation", "translation"),
    *("image-to-image", "image-to-text", "visual-question-answering", "vqa"),
)
REFUSED_TASKS = {
    **dict.fromkeys(_MEDIA_TASKS, "this one can read images, audio or video from paths and URLs"),
    **dict.fromkeys(("text-to-audio", "text-to-speech"), "this one makes audio"),
    **dict.fromkeys(_REMOVED_TASKS, "transformers no longer has this one"),
}


def task_of(settings: Settings) -> str:
    task = ALIASES.get(settings.task, settings.task)
    if task not in TASKS:
        family = task.partition("_")[0]  # as in translation_en_to_fr
        raise StartupError(
            f"invalid setting task = {quote(task)}: /forward runs only transformers' text tasks, and "
            f"{REFUSED_TASKS.get(family, 'this is not one')}. Use one of {', '.join([*TASKS, *ALIASES])}"
        )
    if task == GENERATION and settings.pipeline_model:
        raise StartupError(
            f"pipeline_model is set, but the task is {GENERATION}, which runs on the generator: "
            "set task too, or set model in its place"
        )
    return task


def pipeline_source(settings: Settings) -> tuple[str, str | None] | None:
    """Returns where the pipeline's model is, and at which revision. Text generation has no such model."""
    task = task_of(settings)
    if task == GENERATION:
        return None
    return (settings.pipeline_model, None) if settings.pipeline_model else DEFAULT_MODELS[task]
