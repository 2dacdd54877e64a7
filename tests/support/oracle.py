"""transformers in fp32 as the judge of our answers."""

import io
from typing import NamedTuple

import pytest
import torch
import transformers
from PIL import Image

# Two logits closer than this may swap places by rounding alone. From the first such step on,
# greedy answers may differ, so nothing after it is compared.
NEAR_TIE = 1e-3


class Expected(NamedTuple):
    prompt_ids: list[int]
    token_ids: list[int]
    logprobs: torch.Tensor  # [steps, vocabulary]: logits, less each step's log-sum-exp

    @property
    def decided_steps(self):
        best = self.logprobs.topk(2).values
        ties = (best[:, 0] - best[:, 1] < NEAR_TIE).nonzero()
        return int(ties[0]) if len(ties) else len(best)

    def check(self, prompt_ids, token_ids, top_logprobs, tolerance=2e-4):
        """`top_logprobs` has, for each step, pairs of a token id and its logprob."""
        assert list(prompt_ids) == self.prompt_ids
        steps = self.decided_steps
        assert steps >= len(self.token_ids) // 2, "this case ties too early to prove much"
        assert list(token_ids[:steps]) == self.token_ids[:steps]
        for step in range(steps):
            ids, values = zip(*top_logprobs[step], strict=True)
            assert values == pytest.approx(self.logprobs[step, list(ids)].tolist(), abs=tolerance)

    def check_answer(self, answer, **tolerance):
        top = [[(other.token_id, other.logprob) for other in e.top] for e in answer.logprobs]
        self.check(answer.summary.prompt_token_ids, answer.token_ids, top, **tolerance)


class Oracle:
    def __init__(self, folder):
        self.model = transformers.AutoModelForImageTextToText.from_pretrained(
            folder, dtype=torch.float32
        )
        # Put together by hand: AutoProcessor wants torchvision for the video half.
        self.processor = transformers.Idefics3Processor(
            transformers.Idefics3ImageProcessorPil.from_pretrained(folder),
            transformers.AutoTokenizer.from_pretrained(folder),
            **{
                key: value
                for key, value in transformers.Idefics3Processor.get_processor_dict(folder)[
                    0
                ].items()
                if key in ("image_seq_len", "chat_template")
            },
        )

    def inputs(self, request):
        conversation = [
            {
                "role": message.role,
                "content": [
                    {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"}
                    for part in message.parts
                ],
            }
            for message in request.messages
        ]
        parts = [part for message in request.messages for part in message.parts]
        images = [Image.open(io.BytesIO(p.source)) for p in parts if not isinstance(p, str)]
        text = self.processor.apply_chat_template(conversation, add_generation_prompt=True)
        options = dict(request.processor_options)
        return self.processor(text=text, images=images or None, return_tensors="pt", **options)

    def expect(self, request):
        return generate(self.model, self.inputs(request), request.sampling)


def generate(model, inputs, sampling):
    torch.set_num_threads(2)
    result = model.generate(
        **inputs,
        do_sample=False,
        max_new_tokens=sampling["max_tokens"],
        repetition_penalty=sampling.get("repetition_penalty", 1.0),
        eos_token_id=None,
        pad_token_id=0,
        use_cache=True,
        output_logits=True,
        return_dict_in_generate=True,
    )
    prompt_ids = inputs["input_ids"][0].tolist()
    token_ids = result.sequences[0, len(prompt_ids) :].tolist()
    return Expected(prompt_ids, token_ids, torch.cat(result.logits).log_softmax(-1))
