"""The real application, services and queue with no Ray, in a child process that is replaced if killed."""

import argparse
import multiprocessing
import signal
import socket
import sys

from gpt2_serve.core.runtime import LocalServices
from gpt2_serve.services.generator.model_pool import ModelPool
from gpt2_serve.settings import load_settings
from tests.rig import serving_models


def serve(model, listener):
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    settings = load_settings({"model": model, "device": "cpu", "threads": 1})
    with serving_models(LocalServices(settings).registry(ModelPool(settings)), listener) as url:
        print(f"Ready at {url}", flush=True)
        signal.pause()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--port", type=int, required=True)
    args = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # which ends the child too, as it is a daemon
    listener = socket.create_server(("127.0.0.1", args.port))  # here, so that it outlives a child
    while True:
        child = multiprocessing.get_context("fork").Process(
            target=serve, args=(args.model, listener), daemon=True
        )
        child.start()
        child.join()
        if child.exitcode != -signal.SIGKILL:
            sys.exit(child.exitcode)


if __name__ == "__main__":
    main()
