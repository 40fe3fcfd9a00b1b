"""OpenVINO GenAI, on our export as GGUF, which it reads for Llama's family. `pip install openvino-genai`"""

import time

import numpy as np
import openvino
import openvino_genai

from bench.harness.cases import Case
from bench.harness.runner import Work
from bench.sides import decode_seconds, exported, pretrained, prompt_and_count
from tinygrad_gpt.backend.host import thread_count


class _Stamps(openvino_genai.StreamerBase):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.moments: list[float] = []

    def write(self, _: object) -> object:
        self.moments.append(time.perf_counter())
        return openvino_genai.StreamingStatus.RUNNING

    def end(self) -> None:
        pass


def prepare(case: Case, side: str, device: str) -> Work:
    path = exported(pretrained(case), "q8_0" if case.precision == "int8" else "float16")
    options = {"INFERENCE_PRECISION_HINT": "f32"} if case.precision == "bfloat16 weights" else {}  # else it chooses
    pipeline = openvino_genai.LLMPipeline(str(path), "CPU", INFERENCE_NUM_THREADS=thread_count(), **options)
    prompts, count = prompt_and_count(case)

    def generate() -> float | None:
        stamps = _Stamps()
        prompts[0][0] += 1  # it keeps the keys and values of a prompt that it has seen, and would not read it again
        pipeline.generate(openvino.Tensor(np.array(prompts)), streamer=stamps, max_new_tokens=count, ignore_eos=True)
        assert len(stamps.moments) == count
        return decode_seconds(stamps.moments)

    return generate
