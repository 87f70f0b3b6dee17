"""Writes a queue as a release leaves it, and what that release says of its contents.

Run it in a checkout of the release: PYTHONPATH=. python PATH/write.py PATH/VERSION
"""

import json
import sys
import time
from pathlib import Path

from gpt2_serve.errors import GenerationFailed
from gpt2_serve.jobs.store.database import Database
from gpt2_serve.jobs.store.location import database_url
from gpt2_serve.settings import load_settings
from tests.jobs.scripted import finish_batch, scripted_server, start_batch
from tests.loopback import wait_for


def fill(server):
    """Leaves work in every state. The scripted generator holds back prompts that start with "slow"."""
    server.generator.faults["broken"] = [GenerationFailed("Generation failed: NaN.")]
    ended = [server.add("é🙂 done", {"Idempotency-Key": "once"}), server.add("broken")]
    for location in ended:
        server.result(location)
    bodies = [{"prompt": "one"}, {"max_tokens": -1}]
    batch, _, _ = finish_batch(server.client, start_batch(server.client, bodies, metadata={"by": "é"}))
    ended.append(f"/v1/batches/{batch.id}")
    for file in server.client.files.list():
        ended += [f"/v1/files/{file.id}", f"/v1/files/{file.id}/content"]

    waiting = server.add("slow prompt", max_tokens=7, temperature=0.5)
    begun = start_batch(server.client, [{"prompt": "two"}, {"prompt": "slow line"}])
    wait_for(lambda: server.client.batches.retrieve(begun.id).request_counts.completed == 1)
    wait_for(lambda: len(server.generator.running) == 2)
    held = [prompt for each in server.generator.seen for prompt in each.prompts]
    seeds = {"".join(map(chr, prompt.ids)): prompt.seed for prompt in held}
    return {
        "time": time.time(),
        "replies": {path: server.http.get(path).raise_for_status().text for path in ended},
        "waiting_prompt": waiting,
        "begun_batch": begun.id,
        "seeds": {text: seeds[text] for text in ("slow prompt", "slow line")},
    }


if __name__ == "__main__":
    stem = Path(sys.argv[1]).resolve()
    settings = load_settings({"database_url": f"sqlite:///{stem}.db", "job_attempts": 1})
    database = Database(database_url(settings), settings)
    with scripted_server(database) as server:
        contents = fill(server)
    database.engine.dispose()
    stem.with_suffix(".json").write_text(json.dumps(contents, indent=2) + "\n")
