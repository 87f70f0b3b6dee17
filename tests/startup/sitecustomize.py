"""Runs first in each Python process that the tests start. It cuts a third off the imports in Ray's."""

import gc
import sys


class NoPandasForServe:
    """Serve imports pandas if it can. Only the tests install it, so a user's replicas do without it too."""

    @staticmethod
    def find_spec(name, path=None, target=None):
        importer = sys.modules.get("ray.serve._private.utils")
        if name == "pandas" and importer and not hasattr(importer, "pd"):
            raise ModuleNotFoundError(name)


if any("/ray/" in argument for argument in sys.orig_argv):
    sys.meta_path.insert(0, NoPandasForServe)
    gc.set_threshold(50_000)  # at its default of 700, imports set off hundreds of collections
