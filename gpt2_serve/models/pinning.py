"""Fixes the hub commits that the configured models come from."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from threading import Lock

from gpt2_serve.errors import StartupError
from gpt2_serve.models import model_files
from gpt2_serve.models.saved_model import SavedModel, locate
from gpt2_serve.models.spec import GPT2_TOKENIZER, may_use_gpt2_tokenizer
from gpt2_serve.settings import Settings

PINNING_THREADS = 16


def pinned(settings: Settings, wait_for_hub: bool = False) -> Settings:
    """Returns the settings with a commit for each hub revision, so that all replicas load the same files.

    What cannot be resolved at the first attempt is left for the first replica that loads it.
    With `wait_for_hub`, an outage that hides the default model's commits is first waited out.
    """
    commits = _Commits()
    if wait_for_hub:
        with suppress(StartupError):  # the replicas may have a copy
            model_files.waiting_for_hub(lambda: _resolve_or_raise(settings, commits))
    with ThreadPoolExecutor(PINNING_THREADS, "pin") as pool:
        default, *others = pool.map(
            lambda name: _revisions(settings.for_model(name), commits), settings.model_names
        )
    entries = zip(settings.models.items(), others, strict=True)
    models = {name: entry.model_copy(update=revisions) for (name, entry), revisions in entries}
    return settings.model_copy(update={**default, "models": models})


class _Commits:
    """Resolves each revision once, so that models with one base or tokenizer get the same commit."""

    def __init__(self) -> None:
        self._found: dict[tuple[str, str | None], str | None] = {}
        self._locks: dict[tuple[str, str | None], Lock] = {}
        self.outages: dict[tuple[str, str | None], StartupError] = {}
        self.guessed: set[tuple[str, str | None]] = set()

    def of(self, source: str, revision: str | None) -> str | None:
        """Returns the commit, or None for a path or if the hub names none."""
        if not model_files.is_on_hub(source):
            return None
        from gpt2_serve.models import hub  # folders do not need it

        key = source, revision
        with self._locks.setdefault(key, Lock()):
            if key not in self._found:
                self._found[key] = None
                try:
                    with model_files.hub_errors(source, revision, "model"):
                        self._found[key] = hub.resolve(source, revision, retry=False)
                except StartupError as error:
                    if model_files.is_outage(error):
                        self.outages[key] = error
            return self._found[key]

    def forget_outages(self) -> None:
        while self.outages:
            del self._found[self.outages.popitem()[0]]


def _resolve_or_raise(settings: Settings, commits: _Commits) -> None:
    commits.forget_outages()
    _revisions(settings, commits)
    # A model with a config of nanoGPT's may still have a tokenizer of its own, and never need GPT-2's.
    needed = [error for key, error in commits.outages.items() if key not in commits.guessed]
    if needed:
        raise needed[0]


def _revisions(settings: Settings, commits: _Commits) -> dict[str, str]:
    """Returns the commits of one model's sources, by the name of their setting."""
    found = {"revision": commits.of(settings.model, settings.revision)}
    if settings.tokenizer:
        found["tokenizer_revision"] = commits.of(settings.tokenizer, settings.tokenizer_revision)
    if settings.base_model and settings.base_revision:
        found["base_revision"] = commits.of(settings.base_model, settings.base_revision)
    with suppress(Exception):
        model = _with_configs(settings, found["revision"])
        if settings.base_model or model.is_adapter:
            base = model.base_source(settings.base_model, settings.base_revision)
            found["base_revision"] = commits.of(*base)
        elif not settings.tokenizer and may_use_gpt2_tokenizer(model):
            commits.guessed.add((GPT2_TOKENIZER, settings.tokenizer_revision))
            found["tokenizer_revision"] = commits.of(GPT2_TOKENIZER, settings.tokenizer_revision)
    return {name: commit for name, commit in found.items() if commit}


def _with_configs(settings: Settings, commit: str | None) -> SavedModel:
    """Finds a model's configs. For a revision that was a commit already, only the cache is looked in."""
    if commit and commit == settings.revision:
        from gpt2_serve.models import hub

        return SavedModel(settings.model, hub.snapshot(settings.model, commit), commit)
    if not commit and model_files.is_on_hub(settings.model):
        raise StartupError(f"model {settings.model!r} has no known commit")
    return locate(settings.model, commit)
