"""A chat-completions server on this machine that can be made to misbehave, and a tiny Qwen3-VL of the real classes."""

import base64
import hashlib
import io
import json
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
from PIL import Image


@dataclass
class Asked:
    body: dict
    headers: dict

    @property
    def parts(self):
        return self.body["messages"][0]["content"]

    @property
    def frames(self):
        encoded = (part["image_url"]["url"].partition(",")[2] for part in self.parts[:-1])
        return np.stack([np.asarray(Image.open(io.BytesIO(base64.b64decode(each)))) for each in encoded])

    @property
    def caption(self):
        return f"a scene, {hashlib.sha256(json.dumps(self.parts).encode()).hexdigest()[:6]}"


def completion(text, finish_reason="stop", **more):
    message = {"role": "assistant", "content": text} | more
    return 200, {"choices": [{"index": 0, "message": message, "finish_reason": finish_reason}]}, {}


def error(status, message, code=None, **headers):
    return status, {"error": {"message": message, "code": code}}, headers


@dataclass
class Captioner:
    url: str = ""
    asked: list = field(default_factory=list)
    answer: object = None
    """Given a request's number and the request, a status, a body and headers; or None for the usual caption."""


@contextmanager
def caption_server():
    captioner, lock = Captioner(), threading.Lock()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            asked = Asked(json.loads(self.rfile.read(int(self.headers["Content-Length"]))), dict(self.headers))
            with lock:
                number = len(captioner.asked)
                captioner.asked.append(asked)
            status, body, headers = (captioner.answer and captioner.answer(number, asked)) or completion(asked.caption)
            content = json.dumps(body).encode()
            with suppress(ConnectionError):
                self.send_response(status)
                for name, value in (
                    {"Content-Type": "application/json", "Content-Length": len(content)} | headers
                ).items():
                    self.send_header(name.replace("_", "-"), value)
                self.end_headers()
                self.wfile.write(content)

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        captioner.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield captioner
        finally:
            server.shutdown()


_TEMPLATE = (
    "{% for part in messages[0].content %}"
    "{{ '<|vision_start|><|image_pad|><|vision_end|>' if part.type == 'image' else part.text }}"
    "{% endfor %}"
)


def save_tiny_qwen(folder):
    """Its words are random and depend on the frames. Its generation config ends each answer after a few."""
    import torch
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast, Qwen3VLConfig, Qwen3VLForConditionalGeneration

    special = ["<unk>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
    words = [*special, *(f"w{number}" for number in range(58))]
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(special)
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|im_end|>").save_pretrained(folder)
    (folder / "chat_template.jinja").write_text(_TEMPLATE)
    images = {"patch_size": 16, "temporal_patch_size": 2, "merge_size": 2, "processor_class": "Qwen3VLProcessor"}
    images["size"] = {"shortest_edge": 1024, "longest_edge": 16777216}
    for name, kind in {
        "preprocessor_config.json": {"image_processor_type": "Qwen2VLImageProcessorFast"},
        "video_preprocessor_config.json": {"video_processor_type": "Qwen3VLVideoProcessor"},
    }.items():
        (folder / name).write_text(json.dumps(images | kind))

    sizes = {"hidden_size": 32, "intermediate_size": 32, "initializer_range": 0.5}
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2], "mrope_interleaved": True}
    text = {"vocab_size": len(words), "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = Qwen3VLConfig(
        text_config=sizes | text | {"head_dim": 16, "rope_parameters": rope},
        vision_config=sizes | {"depth": 1, "num_heads": 2, "out_hidden_size": 32, "deepstack_visual_indexes": [0]},
        vision_start_token_id=2,
        vision_end_token_id=3,
        image_token_id=4,
        video_token_id=5,
    )
    torch.manual_seed(0)
    model = Qwen3VLForConditionalGeneration(config)
    model.generation_config.update(
        eos_token_id=1, suppress_tokens=[0, 2, 3, 4, 5], min_new_tokens=5, exponential_decay_length_penalty=(5, 100.0)
    )
    model.save_pretrained(folder)
    return folder
