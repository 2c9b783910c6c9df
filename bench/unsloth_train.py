#!/usr/bin/env python3
"""LoRA throughput of Unsloth on a model shape, as a baseline.

Random bf16 weights and tokens, no gradient checkpointing, and otherwise Unsloth's own choices. The
output is that of torch_train.py.
"""

import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

os.environ.update(HF_HUB_OFFLINE="1", UNSLOTH_DISABLE_STATISTICS="1")
os.environ.update(UNSLOTH_WARN_UNINITIALIZED="0")

from unsloth import FastLanguageModel  # It patches the libraries below, so it comes first.

# isort: split
import torch
from peer_steps import lora_targets, parser_for, time_steps
from safetensors.torch import save_file
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast


def write_empty_model(config: Path, folder: Path) -> None:
    """Unsloth loads only folders. Transformers makes up, on the device, the weights one lacks."""
    folder.mkdir()
    shutil.copy(config, folder)
    save_file({}, folder / "model.safetensors", {"format": "pt"})
    special = {f"{role}_token": f"<{role}>" for role in ("pad", "eos", "bos", "unk")}
    words = models.WordLevel({token: i for i, token in enumerate(special.values())}, "<unk>")
    PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words), **special).save_pretrained(folder)


def randomize(model: torch.nn.Module) -> None:
    """Transformers doesn't initialize Unsloth's own layers, and matmuls of zeros run faster."""
    for name, parameter in model.named_parameters():
        if name.endswith(("proj_bias", ".bias")):
            parameter.data.zero_()
        elif parameter.ndim > 1:
            parameter.data.normal_(0, 0.02)


def main() -> None:
    args = parser_for(__doc__).parse_args()
    args.model = args.model.resolve()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch) / args.model.name
        write_empty_model(args.model / "config.json", folder)
        model, _ = FastLanguageModel.from_pretrained(
            str(folder),
            max_seq_length=args.seq,
            dtype=torch.bfloat16,
            load_in_4bit=False,
            use_gradient_checkpointing=False,
            fix_tokenizer=False,
        )
        randomize(model)
        vocab = model.config.vocab_size
        options: dict[str, Any] = {
            kind: names for kind, names in lora_targets(model, args.lora_targets).items() if names
        }
        if os.environ.get("UNSLOTH_USE_NEW_MODEL") == "1":  # Its general loader, and not Llama's.
            options["finetune_vision_layers"] = (
                True  # Or it keeps only attention's and MLPs' targets.
            )
        model = FastLanguageModel.get_peft_model(
            model,
            r=args.lora,
            lora_alpha=2 * args.lora,
            use_gradient_checkpointing=False,
            **options,
        ).train()

        def loss_of_random_batch() -> torch.Tensor:
            tokens = torch.randint(vocab, (args.batch, args.seq), device=args.device)
            with torch.autocast(args.device, torch.bfloat16):
                return model(input_ids=tokens, labels=tokens, use_cache=False).loss

        time_steps(args, "Unsloth", model, loss_of_random_batch)


if __name__ == "__main__":
    main()
