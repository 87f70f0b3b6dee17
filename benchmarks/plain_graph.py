"""The baseline over HTTP: `@serve.batch` around transformers' `generate`, 16 a batch, with no streaming."""

import argparse
import contextlib
import os
import signal
from typing import Any

from gpt2_serve.cluster.private_home import isolate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--port", type=int, required=True)
    args = parser.parse_args()
    isolate()
    from ray import serve

    from gpt2_serve.cluster.local import local_cluster

    @serve.deployment(ray_actor_options={"num_cpus": os.cpu_count()}, max_ongoing_requests=64)
    class Plain:
        def __init__(self, model: str) -> None:
            from transformers import AutoTokenizer, GPT2LMHeadModel

            self.model = GPT2LMHeadModel.from_pretrained(model)
            self.tokenizer = AutoTokenizer.from_pretrained(model, padding_side="left")
            self.tokenizer.pad_token = self.tokenizer.eos_token

        @serve.batch(max_batch_size=16, batch_wait_timeout_s=0.01)
        async def generate(self, bodies: list[dict[str, Any]]) -> list[str]:
            inputs = self.tokenizer([body["prompt"] for body in bodies], return_tensors="pt", padding=True)
            temperature, top_p = bodies[0]["temperature"], bodies[0]["top_p"]
            sampling = {"do_sample": True, "temperature": temperature, "top_p": top_p, "top_k": 0}
            output = self.model.generate(
                **inputs,
                **(sampling if temperature else {"do_sample": False}),
                max_new_tokens=max(body["max_tokens"] for body in bodies),
                eos_token_id=None,
            )
            new = output[:, inputs["input_ids"].shape[1] :]
            return [
                self.tokenizer.decode(ids[: body["max_tokens"]])
                for ids, body in zip(new, bodies, strict=True)
            ]

        async def __call__(self, request: Any) -> dict[str, Any]:
            return {"choices": [{"text": await self.generate(await request.json())}]}

    with contextlib.suppress(KeyboardInterrupt), local_cluster():
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        serve.start(http_options={"host": "127.0.0.1", "port": args.port})
        serve.run(Plain.bind(args.model))  # type: ignore[attr-defined]
        print("Ready at", args.port, flush=True)
        signal.pause()


if __name__ == "__main__":
    main()
