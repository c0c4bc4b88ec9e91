import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fedctl
from support import events

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_the_table_example_learns():
    assert fedctl.run(EXAMPLES / "table/job.json", set={"executor.workers": 0}).metrics["test_accuracy"] > 0.75


def test_the_lora_example_moves_only_its_adapters(monkeypatch):
    for name, value in {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "1"}.items():
        monkeypatch.setenv(name, value)
    peft, tokenizers, transformers = map(pytest.importorskip, ("peft", "tokenizers", "transformers"))
    tiny = str(Path("tiny").absolute())
    config = transformers.GPT2Config(vocab_size=4, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    torch.manual_seed(0)
    base = transformers.GPT2LMHeadModel(config)
    base.save_pretrained(tiny)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"other": 0, "self": 1, ".": 2, "(": 3}, "other"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tiny)
    sites = ["json", "html"]
    settings = {"model.name": tiny, "data.tokenizer": tiny, "clients.names": sites, "data.sites": sites}

    result = fedctl.run(EXAMPLES / "lora/job.json", set={**settings, "executor.workers": 0})

    assert result.history[-1]["metrics"]["test_loss"] < result.history[0]["metrics"]["test_loss"]
    traffic = events(result.path, "task_sent") + events(result.path, "result_received")
    assert {event["bytes"] for event in traffic} == {8 * (16 + 48) * 4}
    trained = {
        name.removeprefix("base_model.model.").replace(".base_layer", ""): t for name, t in result.model.params.items()
    }
    assert all(torch.equal(trained[name], tensor) for name, tensor in base.state_dict().items())

    subprocess.run([sys.executable, EXAMPLES / "lora/export.py", result.path, "adapters"], check=True)
    assert json.loads(Path("adapters/adapter_config.json").read_text())["r"] == 8
    exported = peft.PeftModel.from_pretrained(base, "adapters").state_dict()
    assert all(torch.equal(exported[name], tensor) for name, tensor in result.model.params.items())
