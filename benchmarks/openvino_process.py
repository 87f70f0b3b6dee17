"""Runs OpenVINO GenAI in its own environment: a line of JSON in for each batch, and its tokens out."""

import json
import sys

import numpy as np
import openvino
import openvino_genai


def main() -> None:
    folder, properties = sys.argv[1], json.loads(sys.argv[2])
    if "scheduler_config" in properties:
        scheduler = openvino_genai.SchedulerConfig()
        for name, value in properties["scheduler_config"].items():
            setattr(scheduler, name, value)
        properties["scheduler_config"] = scheduler
    pipeline = openvino_genai.LLMPipeline(folder, "CPU", **properties)
    for line in sys.stdin:
        prompts, new_tokens, temperature, top_p = json.loads(line)
        ids = np.array(prompts, np.int64)
        inputs = openvino_genai.TokenizedInputs(openvino.Tensor(ids), openvino.Tensor(np.ones_like(ids)))
        config = openvino_genai.GenerationConfig(max_new_tokens=new_tokens, ignore_eos=True, do_sample=False)
        if temperature:
            config.do_sample, config.temperature, config.top_p = True, temperature, top_p
        if properties.get("prompt_lookup"):
            config.num_assistant_tokens, config.max_ngram_size = 5, 3
        print(json.dumps(pipeline.generate(inputs, config).tokens), flush=True)


if __name__ == "__main__":
    main()
