"""A real `noria serve` on loopback, and a model that says what a test wants."""

import http.client
import json
import re
import subprocess
import time
from contextlib import closing

import numpy as np
import openai
from gguf.vocab import bytes_to_unicode

from tiny_models import TinyModel
from tiny_vocabulary import EOS, TOKENS, gguf_metadata

TOOL_TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }} Use <tool_call> after <think>.<|im_end|>\n{% endif %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}"
    "{% for call in message.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|im_end|>\n"
    "{% endfor %}<|im_start|>assistant\n{% if enable_thinking is false %}<think></think>{% endif %}"
)


def write_parrot(path, script, controls=(), template=TOOL_TEMPLATE):
    """After any other token it says the script's parts, which must differ, one token each, and ends."""
    model = TinyModel("llama", layers=1, vocabulary=352, context=4096)
    metadata, spelling = gguf_metadata(model.vocabulary), bytes_to_unicode()
    names, types, chain = metadata["tokenizer.ggml.tokens"], metadata["tokenizer.ggml.token_type"], []
    for at, part in enumerate(script, len(TOKENS)):
        if part not in names:
            names[at] = part if part in controls else "".join(spelling[byte] for byte in part.encode())
            types[at] = 3 if part in controls else 1
        chain.append(names.index(part) if part in names else at)
    embedding, output = np.zeros((2, model.vocabulary, model.width), np.float32)
    embedding[:, 0] = 1
    embedding[chain] = np.eye(model.width)[1 : len(chain) + 1]
    output[[*chain, EOS], range(len(chain) + 1)] = 3
    tensors = {"token_embd.weight": embedding, "output.weight": output, "output_norm.weight": np.ones(model.width)}
    tensors["blk.0.attn_output.weight"] = np.zeros((model.width, model.width))
    tensors["blk.0.ffn_down.weight"] = np.zeros((model.width, model.feed_forward))
    return model.write_gguf(path, metadata | {"tokenizer.chat_template": template}, tensors)


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return result


class Server:
    def __init__(self, noria, log, *arguments, key="unused"):
        self.log, self.key = log, key
        with log.open("w") as errors:
            self.process = subprocess.Popen(noria.command("serve", "--port", 0, "-t", 1, *arguments), stderr=errors)

        def announced():
            assert self.process.poll() is None, log.read_text()
            return re.search(r"http://127\.0\.0\.1:(\d+)/v1", log.read_text())

        address = eventually(announced)
        self.port = int(address[1])
        self.client = openai.OpenAI(base_url=address[0], api_key=key, max_retries=0, timeout=120)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.client.close()
        self.process.terminate()
        try:
            self.process.wait(60)
        finally:
            self.process.kill()
        assert "Traceback" not in self.log.read_text()

    def send(self, path, body=None, headers=None, method=None):
        """The connection, with the request sent. Closing it is leaving."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        headers = {"Authorization": f"Bearer {self.key}"} | (headers or {})
        body = json.dumps(body) if isinstance(body, dict) else body
        connection.request(method or ("GET" if body is None else "POST"), path, body, headers)
        return connection

    def call(self, *arguments, **options):
        """The response, with its text in `text`."""
        with closing(self.send(*arguments, **options)) as connection:
            response = connection.getresponse()
            response.text = response.read().decode()
            return response

    def health(self):
        return json.loads(self.call("/health").text)

    def await_idle(self):
        eventually(lambda: not any(map(self.health().get, ("running", "waiting", "pages_in_use"))))
