"""The baseline of a start: one deployment that does nothing, with workers started as Ray starts them."""

import argparse
import contextlib
import signal

from gpt2_serve.cluster.private_home import isolate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="ignored")
    parser.add_argument("--port", type=int, required=True)
    args = parser.parse_args()
    isolate()
    from ray import serve

    from gpt2_serve.cluster.local import local_cluster

    @serve.deployment
    class Empty:
        async def __call__(self) -> str:
            return ""

    with contextlib.suppress(KeyboardInterrupt), local_cluster(fork_workers=False):
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        serve.start(http_options={"host": "127.0.0.1", "port": args.port})
        serve.run(Empty.bind())  # type: ignore[attr-defined]
        print("Ready at", args.port, flush=True)
        signal.pause()


if __name__ == "__main__":
    main()
