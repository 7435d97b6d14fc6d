"""How ``gradaudit diff`` ends on files that would never end, or would take all memory.

python -m benchmarks.diff_limits [CASE ...]

Each command runs with its memory capped, on Linux. It must end in the expected way and in time.
"""

import json
import os
import pickle
import resource
import subprocess
import sys
import time
import zipfile
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile

import torch
from safetensors.torch import save_file

CAP_BYTES, MOST_SECONDS = 3 * 2**30, 60
STATE = {"embed_tokens.weight": torch.ones(8, 4)}
DEEP = "[" * 200_000
LOOP = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"


class Calls:
    def __init__(self, *call):
        self.call = call

    def __reduce__(self):
        return self.call


def checkpoint(content):
    torch.save(content, "w.pt")
    return ["good", "w.pt"]


def holds_itself():
    content = {}
    content["model"] = content
    return checkpoint(content)


def archive(content, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile("w.pt", "w", compression) as file:
        file.writestr("w/data.pkl", content)
    return ["good", "w.pt"]


def endless_hash():
    """A key that is a tuple of two of the tuple before it, 100 times over."""
    doubled = pickle.BINPUT + b"\0" + pickle.BINGET + b"\0" + pickle.TUPLE2
    key = pickle.EMPTY_TUPLE + doubled * 100
    return archive(b"\x80\x02" + pickle.EMPTY_DICT + key + pickle.NONE + pickle.SETITEM + b".")


def header(text):
    Path("w").write_bytes(len(text).to_bytes(8, "little") + text.encode())
    return ["good", "w"]


def folder(files, weights="model.safetensors", state=STATE):
    Path("m").mkdir()
    save_file(state, f"m/{weights}")
    for name, text in files.items():
        Path("m", name).write_text(text)
    return ["good", "m"]


def endless_pattern():
    lora = {f"{'layer.' * 10}q.lora_{half}.weight": torch.ones(4, 4) for half in "AB"}
    options = json.dumps({"alpha_pattern": {"(.*)*x": 1}})
    return folder({"adapter_config.json": options}, "adapter_model.safetensors", lora)


def endless_model():
    config = json.dumps({"model_type": "llama", "num_hidden_layers": 10**9})
    return folder({"config.json": config}, state={"other": torch.ones(2)})


def token_list(text):
    Path("ids").write_text(text)
    return ["good", "good", "--used-tokens", "ids"]


def data(name, text, template=None):
    import tokenizers
    import transformers

    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "tea": 1}, "?"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
    tokenizer.chat_template = template
    tokenizer.save_pretrained("tokenizer")
    Path(name).write_text(text)
    return ["good", "good", "--data", name, "--tokenizer", "tokenizer"]


def pipe():
    os.mkfifo("w")
    return ["good", "w"]


# Each case writes its files and returns the command's arguments. With it is what must be printed.
CASES = {
    "holds-itself": (holds_itself, "holds itself"),
    "expanded": (lambda: checkpoint({"w": torch.ones(1).expand(10**12)}), "expanded or sparse"),
    "sparse": (
        lambda: checkpoint({"w": torch.zeros(10**6, 10**6, layout=torch.sparse_coo)}),
        "expanded or sparse",
    ),
    "meta": (lambda: checkpoint({"w": torch.ones(2, device="meta")}), "no values"),
    "long-name": (lambda: checkpoint({"w" * 10**6: torch.ones(2)}), "1,000 characters"),
    "allocation": (lambda: checkpoint(STATE | {"b": Calls(bytearray, (10**11,))}), "of memory"),
    "compressed": (lambda: archive(bytes(10**7), zipfile.ZIP_DEFLATED), "compressed"),
    "pipe": (pipe, "is a pipe"),
    "deep-header": (lambda: header('{"w":' + DEEP), "damaged"),
    "huge-shape": (
        lambda: header('{"w":{"dtype":"F32","shape":[1000000000000],"data_offsets":[0,0]}}'),
        "damaged",
    ),
    "deep-config": (lambda: folder({"config.json": DEEP}), "nested too deeply"),
    "long-id": (lambda: token_list("9" * 400), "is not a token id"),
    "deep-data": (lambda: data("d.jsonl", DEEP), "nested too deeply"),
    "long-id-in-data": (lambda: data("d.jsonl", f'{{"input_ids": [{10**400}]}}'), "64 bits"),
    "half-emoji": (lambda: data("d.jsonl", '"\\ud83d"'), "half of a character"),
    "endless-hash": (endless_hash, "does not end"),
    "endless-pattern": (endless_pattern, "does not end"),
    "endless-model": (endless_model, "the limit of"),
    "endless-template": (lambda: data("d.txt", "tea", LOOP), "does not end"),
    "huge-template": (lambda: data("d.txt", "tea", "{{ 'a' * messages|length ** 20 }}"), "memory"),
    "long-template": (lambda: data("d.txt", "tea", "{{ 'tea ' * 10**6 }}"), "writes more than"),
    "line-of-140-MB": (lambda: data("d.txt", "tea " * 35_000_000), "longer than the limit"),
    "line-of-18-MB": (lambda: data("d.txt", "tea " * 4_500_000), "consistent"),
}


def run_capped(name):
    """The exit status, the output, the seconds and the peak megabytes of one case."""
    with TemporaryDirectory() as scratch, chdir(scratch), TemporaryFile("w+") as output:
        save_file(STATE, "good")
        line = [sys.executable, "-m", "gradaudit", "diff", *CASES[name][0]()]
        start, peak = time.perf_counter(), 0
        process = subprocess.Popen(line, stdout=output, stderr=output)
        resource.prlimit(process.pid, resource.RLIMIT_DATA, (CAP_BYTES, CAP_BYTES))
        while process.poll() is None:
            peak = max(peak, peak_megabytes(process.pid))
            time.sleep(0.05)
            if time.perf_counter() - start > MOST_SECONDS:
                process.kill()
        output.seek(0)
        return process.returncode, output.read(), time.perf_counter() - start, peak


def peak_megabytes(pid):
    """Not from getrusage, where a process inherits the peak of the one that started it."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return max((int(line.split()[1]) // 1024 for line in lines if "VmHWM" in line), default=0)


def main():
    print("| Case | Seconds | Peak MB | Ends with |\n|---|---|---|---|")
    wrong = []
    for name in sys.argv[1:] or CASES:
        status, output, seconds, peak = run_capped(name)
        last = output.strip().rpartition("\n")[2]
        print(f"| {name} | {seconds:.1f} | {peak} | {status}: {last[:170]} |", flush=True)
        if CASES[name][1] not in last or "Traceback" in output:
            wrong.append(name)
    sys.exit(f"did not end as expected: {', '.join(wrong)}" if wrong else 0)


if __name__ == "__main__":
    main()
