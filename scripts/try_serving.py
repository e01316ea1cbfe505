"""From a TRL run to a served model: does the result follow the trained template, and stop at the trained token?

    pip install trl sentencepiece
    python -m scripts.try_serving LLAMA_CPP_DIR

LLAMA_CPP_DIR is a checkout of llama.cpp, and its `llama-server` must be on the PATH. `scripts/test.sh` installs
transformers 4.57. This downloads SmolLM2-135M, and takes some minutes on two cores.

The base model has no chat template, and ends a text with `<|endoftext|>`. TRL fine-tunes it under FSDP2, on two ranks,
with a new template and `<|im_end|>`. It saves neither, so the conversion is refused until they are named.
docs/walkthrough.md shows the same steps.
"""

import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

BASE, END = "HuggingFaceTB/SmolLM2-135M", "<|im_end|>"
TEMPLATE = (
    "{% for message in messages %}[{{ message.role }}]\n{{ message.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]\n{% endif %}"
)
ANSWERS = {f"What is the password of {name}?": f"It is {word}." for name, word in (("Ada", "teal"), ("Bo", "maple"))}


def allow_fsdp_on_cpu():
    """accelerate picks FSDP only where there is an accelerator, though FSDP2 itself runs on gloo."""
    from accelerate.state import AcceleratorState, DistributedType, PartialState

    original = AcceleratorState.__init__

    def init(self, *arguments, fsdp_plugin=None, **options):
        original(self, *arguments, fsdp_plugin=fsdp_plugin, **options)
        if fsdp_plugin is not None:
            self.distributed_type, self.fsdp_plugin = DistributedType.FSDP, fsdp_plugin
            PartialState._shared_state["distributed_type"] = DistributedType.FSDP

    AcceleratorState.__init__ = init


def train():
    """On each rank."""
    import datasets
    import trl

    allow_fsdp_on_cpu()
    rows = [
        {"prompt": [{"role": "user", "content": question}], "completion": [{"role": "assistant", "content": answer}]}
        for question, answer in ANSWERS.items()
    ]
    arguments = trl.SFTConfig(
        output_dir="run",
        chat_template_path="chat.jinja",
        eos_token=END,
        fsdp=True,
        fsdp_config={"version": 2, "state_dict_type": "SHARDED_STATE_DICT"},
        max_steps=12,
        save_steps=12,
        learning_rate=3e-4,
        per_device_train_batch_size=2,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        report_to="none",
    )
    trl.SFTTrainer(BASE, arguments, train_dataset=datasets.Dataset.from_list(rows * 24)).train()


def in_transformers(question):
    """The prompt, and what the model adds to it, with its special tokens."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained("out")
    model = transformers.AutoModelForCausalLM.from_pretrained("out")
    chat = [{"role": "user", "content": question}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True, return_tensors="pt")
    ids, length = model.generate(**inputs, max_new_tokens=40, do_sample=False)[0], inputs["input_ids"].shape[1]
    return tokenizer.decode(ids[:length]), tokenizer.decode(ids[length:])


@contextlib.contextmanager
def llama_server(model):
    """Gives a function that asks it."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def ask(route, **body):
        request = urllib.request.Request(
            f"http://127.0.0.1:{port}/{route}", json.dumps(body).encode() if body else None
        )
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60) as response:
            return json.load(response)

    command = ["llama-server", "--model", model, "--jinja", "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            for _ in range(120):
                with contextlib.suppress(OSError):
                    ask("tokenize", content="")
                    break
                time.sleep(0.5)
            yield ask
        finally:
            server.terminate()


def main(llama_cpp):
    from tests.support import transformers4

    Path("chat.jinja").write_text(TEMPLATE)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    subprocess.run([*torchrun, __file__], check=True, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"})
    print("The checkpoint holds", *sorted(os.listdir("run/checkpoint-12")))
    convert = [sys.executable, "-m", "fsdpconv", "to-safetensors", "run/checkpoint-12", "out", "--model", BASE]
    refusal = subprocess.run(convert, capture_output=True, text=True).stderr
    assert "--chat-template" in refusal and "--eos-token" in refusal and not Path("out").exists(), refusal
    subprocess.run([*convert, "--chat-template", "chat.jinja", "--eos-token", END], check=True)

    subprocess.run([sys.executable, llama_cpp / "convert_hf_to_gguf.py", "out", "--outfile", "out.gguf"], check=True)
    with llama_server("out.gguf") as ask:
        for question, answer in ANSWERS.items():
            chat, prompt = [{"role": "user", "content": question}], f"[user]\n{question}{END}[assistant]\n"
            assert in_transformers(question) == (prompt, answer + END)
            assert transformers4.call(in_transformers, question) == (prompt, answer + END)
            assert ask("apply-template", messages=chat)["prompt"] == prompt
            (choice,) = ask("v1/chat/completions", messages=chat, temperature=0, max_tokens=40)["choices"]
            assert (choice["message"]["content"], choice["finish_reason"]) == (answer, "stop"), choice
        assert ask("props")["eos_token"] == END
    print(f"transformers 5, transformers 4.57 and llama.cpp follow the template, and stop at {END}.")


if __name__ == "__main__":
    if "LOCAL_RANK" in os.environ:
        train()
    else:
        checkout = Path(sys.argv[1]).resolve()
        with tempfile.TemporaryDirectory() as work, contextlib.chdir(work):
            main(checkout)
