"""Makes all replicas take the same commit for a branch of the hub, whenever and wherever they start.

The builder pins what it can, but its node may lack a token, a folder or the hub. For any other branch, the
first replica to resolve it leaves the commit with Ray's head, and the rest take it from there.
"""

import uuid
from collections.abc import Callable
from functools import partial
from typing import Any

from gpt2_serve.cluster import ray_compat
from gpt2_serve.errors import StartupError
from gpt2_serve.models import hub
from gpt2_serve.settings import ModelEntry, Settings


def sharing_commits(asked: Settings, pinned: Settings, several_nodes: bool) -> Callable[[type], type]:
    """Returns a decorator for the classes of one build's deployments. The next build resolves anew."""
    # An adapter that comes later, and names a served model's branch, must get the same commit to share it.
    pairs: list[tuple[Settings | ModelEntry, Settings | ModelEntry]] = [
        (asked, pinned),
        *((entry, pinned.models[name]) for name, entry in asked.models.items()),
    ]
    known = {hub.branch_name(a.model, a.revision): p.revision for a, p in pairs if hub.is_commit(p.revision)}
    agree = partial(_agreed, uuid.uuid4().hex, known, several_nodes)

    def new_replica(kind: type, *_: Any, **__: Any) -> Any:
        hub.resolve_branches_with(agree)
        return object.__new__(kind)

    return lambda kind: type(kind.__name__, (kind,), {"__new__": new_replica})


def _agreed(
    build: str, known: dict[str, Any], several_nodes: bool, branch: str, resolve: Callable[[], str]
) -> str:
    if commit := known.get(branch) or ray_compat.first_value(f"{build}/{branch}", resolve):
        return commit
    if several_nodes:
        raise StartupError("this Ray cannot keep its nodes to one commit: give a commit as the revision")
    return resolve()
