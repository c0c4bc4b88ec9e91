"""Saves a run's adapters in peft's own format: python export.py RUN FOLDER"""

import json
import sys
from pathlib import Path

import lora
from safetensors.torch import load_file

run, folder = map(Path, sys.argv[1:])
options = json.loads((run / "job.json").read_text())["model"]
model = lora.model(options["name"], options["rank"])
model.load_state_dict(load_file(run / "model.safetensors"))
model.save_pretrained(folder)
