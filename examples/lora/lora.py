"""A language model with LoRA adapters, and text for each site. fedctl sends only what requires a gradient."""

import os
import sysconfig
from pathlib import Path

import torch
from torch.utils.data import StackDataset

os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_PROGRESS_BARS="1", TOKENIZERS_PARALLELISM="false")


def model(name: str, rank: int = 8) -> torch.nn.Module:
    """A frozen GPT-2-style model, by its name on the Hugging Face Hub or its folder, with adapters on its attention."""
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    config = LoraConfig(
        task_type="CAUSAL_LM", r=rank, lora_alpha=2 * rank, target_modules=["c_attn"], fan_in_fan_out=True
    )
    return get_peft_model(AutoModelForCausalLM.from_pretrained(name, use_cache=False), config)


def text_of(site: str) -> str:
    """Stands in for a site's private code: the standard-library package that the site is named after."""
    files = sorted((Path(sysconfig.get_path("stdlib")) / site).glob("*.py"))
    return " ".join(word for file in files for word in file.read_text(encoding="utf-8").split())


def blocks(tokenizer: str, sites: list[str], length: int = 64, train: int = 256, test: int = 8) -> dict:
    """For each site, random blocks of its tokens to train on, and others to test on."""
    from transformers import AutoTokenizer

    encode = AutoTokenizer.from_pretrained(tokenizer)
    data = {"train": {}, "test": {}}
    for site in sites:
        tokens = torch.tensor(encode(text_of(site), verbose=False)["input_ids"])
        rows = tokens.unfold(0, length, length)
        rows = rows[torch.randperm(len(rows))]
        for split, chosen in (("test", rows[:test]), ("train", rows[test : test + train])):
            data[split][site] = StackDataset(input_ids=chosen, labels=chosen)  # the model shifts the labels
    return data
