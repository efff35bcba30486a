"""Fine-tunes DistilGPT2 with Hugging Face's Trainer: roundelrun -np 2 python finetune_gpt2.py

It needs `pip install transformers accelerate`, and downloads the model (350 MB) on first use.
"""

import argparse
import math
import pydoc_data.topics
from pathlib import Path

import torch
import torch.distributed as dist
import transformers

import roundel.torch  # noqa: F401 - PyTorch before 2.14 does not find the back end by itself.

TOKENS_PER_SAMPLE = 64
TEST_SAMPLES = 32


def split_text(text: str, model: str) -> list[dict[str, torch.Tensor]]:
    """Cuts the text into samples of equal length, in an order that is the same on all ranks."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
    count = len(tokens) // TOKENS_PER_SAMPLE
    if count <= TEST_SAMPLES:
        needed = (TEST_SAMPLES + 1) * TOKENS_PER_SAMPLE
        raise SystemExit(f"the text has {len(tokens)} tokens, but needs at least {needed}")
    rows = tokens[: count * TOKENS_PER_SAMPLE].view(count, TOKENS_PER_SAMPLE)
    order = torch.randperm(count, generator=torch.Generator().manual_seed(0))
    return [{"input_ids": row, "labels": row} for row in rows[order]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--text", type=Path, help="default: Python's language reference")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--batch-size", type=int, default=2, help="for each rank")
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--output", help="a folder in which to save the model")
    args = parser.parse_args()

    # This must come before TrainingArguments, which would otherwise choose Gloo or NCCL.
    dist.init_process_group("roundel")
    is_first = dist.get_rank() == 0
    if is_first:
        print(f"{dist.get_world_size()} ranks on {dist.get_backend()}")
    else:
        transformers.logging.disable_progress_bar()

    arguments = transformers.TrainingArguments(
        output_dir=args.output or ".",
        use_cpu=not torch.cuda.is_available(),
        max_steps=args.steps,
        per_device_train_batch_size=args.batch_size,
        learning_rate=args.lr,
        ddp_find_unused_parameters=False,
        save_strategy="no",
        report_to="none",
    )
    text = args.text.read_text() if args.text else "\n".join(pydoc_data.topics.topics.values())
    samples = split_text(text, args.model)
    trainer = transformers.Trainer(
        transformers.AutoModelForCausalLM.from_pretrained(args.model),
        arguments,
        train_dataset=samples[TEST_SAMPLES:],
        eval_dataset=samples[:TEST_SAMPLES],
    )

    before = math.exp(trainer.evaluate()["eval_loss"])
    trainer.train()
    after = math.exp(trainer.evaluate()["eval_loss"])
    if is_first:
        print(f"test perplexity {before:.1f} before fine-tuning, perplexity {after:.1f} after")
    if args.output:
        trainer.save_model()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
