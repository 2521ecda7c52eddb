"""Fine-tunes a Hugging Face model on a text file with LoRA and `Trainer`, after `tileops.patch`.

pip install transformers peft accelerate
python examples/finetune_lora.py --model distilbert/distilgpt2 --output adapter
"""

import argparse
from pathlib import Path

import peft
import torch
import transformers

import torch_tileops as tileops


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Fine-tunes a model on a text file with LoRA.")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--text", type=Path, default=Path(__file__), help="by default, this file")
    parser.add_argument("--output", required=True, help="the folder for the adapter")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--length", type=int, default=128, help="tokens in a sample")
    return parser.parse_args()


def main() -> None:
    options = parse_arguments()
    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    tokens = torch.tensor(tokenizer(options.text.read_text()).input_ids)
    length = min(options.length, len(tokens))
    samples = [{"input_ids": row, "labels": row} for row in tokens.unfold(0, length, length)]

    base = transformers.AutoModelForCausalLM.from_pretrained(options.model)
    print(tileops.patch(base))  # The only line that is ours. It may also come after the next two.
    lora = peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
    model = peft.get_peft_model(base, lora)

    arguments = transformers.TrainingArguments(
        options.output,
        max_steps=options.steps,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        gradient_checkpointing=True,
        learning_rate=2e-3,
        bf16=torch.cuda.is_available(),
        save_strategy="no",
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=samples, eval_dataset=samples)
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    print(f"loss before {before:.4f}, after {trainer.evaluate()['eval_loss']:.4f}")
    model.save_pretrained(options.output)


if __name__ == "__main__":
    main()
