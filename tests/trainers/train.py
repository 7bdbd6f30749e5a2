"""Runs in a trainer's environment: takes a few real steps, and records the model in memory.

    python -m trainers.train FOLDER RUN...

Each run gets a folder that holds `base`, the trainer's `output` and `truth.json`.
"""

import importlib.util
import json
import os
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path

import tokenizers
import torch
import transformers

from trainers import probes

CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m['role'] + '\n' + m['content'] + '<|im_end|>\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
STEPS = {"max_steps": 3, "save_steps": 2, "learning_rate": 0.02, "per_device_train_batch_size": 2}
QUIET = {"report_to": "none", "use_cpu": True, "bf16": False, "fp16": False}
ANSWERS = [(f"What is {n} + {n}?", f"It is {2 * n}.", "No idea at all.") for n in range(8)]


def make_base(template=None, pad="<|endoftext|>", tied=True):
    """A model that has not learnt to chat: its end token is not the one that ends a turn."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({c: n for n, c in enumerate(alphabet)}, []))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    inner.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    named = {"eos_token": "<|endoftext|>", "pad_token": pad, "chat_template": template}
    transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **named).save_pretrained("base")
    torch.manual_seed(0)
    sizes = {"vocab_size": 259, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 4}
    others = {"max_position_embeddings": 128, "initializer_range": 0.5, "eos_token_id": 256}
    config = transformers.Qwen3Config(**sizes, **heads, **others, tie_word_embeddings=tied)
    transformers.Qwen3ForCausalLM(config).save_pretrained("base")


def turn(role, content):
    return [{"role": role, "content": content}]


def language_model(model, tokenizer, ids):
    return {
        "ids": ids,
        "logits": probes.logits(model, ids),
        "stops": probes.stops(model, tokenizer),
    }


def scorer(model, ids):
    return {"ids": ids, "logits": probes.logits(model, ids)}


def trained_by(start):
    """The trainer that `start` makes and runs. The libraries' entry points do not return it."""
    trainers, train = [], transformers.Trainer.train

    def noting(self, *args, **options):
        trainers.append(self)
        return train(self, *args, **options)

    transformers.Trainer.train = noting
    try:
        start()
    finally:
        transformers.Trainer.train = train
    return trainers[0]


def trl_run(kind, rows, lora, model="base", **settings):
    import datasets
    import peft
    import trl

    task = "SEQ_CLS" if kind == "Reward" else "CAUSAL_LM"
    adapter = peft.LoraConfig(r=2, target_modules="all-linear", task_type=task) if lora else None
    args = getattr(trl, f"{kind}Config")("output", **STEPS, **QUIET, **settings)
    args.gradient_checkpointing = False
    data = datasets.Dataset.from_list(rows)
    trainer = getattr(trl, f"{kind}Trainer")(
        model, args=args, train_dataset=data, peft_config=adapter
    )
    trainer.train()
    trainer.save_model()
    return trainer.model, trainer.processing_class


def trl_sft(lora):
    make_base(CHATML)
    rows = [{"messages": turn("user", q) + turn("assistant", a)} for q, a, _ in ANSWERS]
    model, tokenizer = trl_run("SFT", rows, lora, eos_token="<|im_end|>", loss_type="nll")
    return language_model(model, tokenizer, probes.chat_ids(tokenizer))


def preferences():
    return [
        {
            "prompt": turn("user", q),
            "chosen": turn("assistant", a),
            "rejected": turn("assistant", b),
        }
        for q, a, b in ANSWERS
    ]


def trl_dpo(lora):
    """With LoRA it goes on from an adapter, of which TRL saves a frozen copy."""
    import peft

    make_base(CHATML, tied=False)
    model = "base"
    if lora:
        start = peft.LoraConfig(r=2, init_lora_weights=False, task_type="CAUSAL_LM")
        model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(model), start)
    model, tokenizer = trl_run("DPO", preferences(), False, model)
    return language_model(model, tokenizer, probes.chat_ids(tokenizer))


def trl_reward(lora):
    """The base has no pad token, so TRL pads with the end token, and scores the one before."""
    make_base(CHATML, pad=None)
    model, tokenizer = trl_run("Reward", preferences(), lora)
    ids = probes.chat_ids(tokenizer)
    return scorer(model, [*ids, tokenizer.eos_token_id]) | {"chat": ids}


def llamafactory_run(stage, lora):
    # It imports this for audio models, and no build of it goes with our torch.
    sys.modules["torchaudio"] = importlib.util.module_from_spec(ModuleSpec("torchaudio", None))
    from llamafactory.data import TEMPLATES
    from llamafactory.train.tuner import run_exp

    make_base(tied=stage == "sft")  # It cannot save a tied reward model.
    rows = [{"instruction": q, "input": "", "output": a, "worse": b} for q, a, b in ANSWERS]
    about = {"file_name": "rows.json", "ranking": stage == "rm"}
    if stage == "rm":
        about["columns"] = {"prompt": "instruction", "chosen": "output", "rejected": "worse"}
    Path("rows.json").write_text(json.dumps(rows))
    Path("dataset_info.json").write_text(json.dumps({"rows": about}))
    args = {"model_name_or_path": "base", "output_dir": "output", "do_train": True, "stage": stage}
    args |= {"dataset": "rows", "dataset_dir": ".", "template": "chatml", "lora_rank": 2}
    args |= {"finetuning_type": "lora" if lora else "full", **STEPS, **QUIET}
    trainer = trained_by(lambda: run_exp(args))
    tokenizer = trainer.processing_class
    prompt, answer = TEMPLATES["chatml"].encode_oneturn(tokenizer, probes.CHAT)
    return trainer.model, tokenizer, prompt + answer


def llamafactory_sft(lora):
    return language_model(*llamafactory_run("sft", lora))


def llamafactory_reward(lora):
    model, _, ids = llamafactory_run("rm", lora)
    with torch.no_grad():
        return {"ids": ids, "logits": model.eval()(torch.tensor([ids]))[2][0, -1:].tolist()}


def swift_run(start, kind, lora, **settings):
    args = {"model": "base", "model_type": "qwen3", "dataset": ["rows.jsonl"], "use_hf": True}
    args |= {"output_dir": "output", "add_version": False, "check_model": False, "lora_rank": 2}
    args |= {"tuner_type": "lora" if lora else "full", "torch_dtype": "float32", **STEPS, **QUIET}
    args |= {"dataloader_num_workers": 0, "gradient_checkpointing": False, "optim": "adamw_torch"}
    rows = (
        {"messages": turn("user", q) + turn("assistant", a), "rejected_response": b}
        for q, a, b in ANSWERS
    )
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    trainer = trained_by(lambda: start(kind(**args, **settings)))
    trainer.template.set_mode("train")
    trainer.template.task_type = "causal_lm"
    ids = trainer.template.encode({"messages": probes.CHAT})["input_ids"]
    return trainer.model, trainer.template.tokenizer, ids


def swift_sft(lora):
    """A LoRA save records the scaling, tokens, template and prompt only in args.json."""
    from swift import SftArguments, sft_main

    make_base()
    settings = {"rope_scaling": '{"rope_type": "yarn"}', "max_model_len": 512}
    settings |= {"new_special_tokens": ["<a>", "<b>"]}
    settings |= {"template": "chatml", "system": 'Say "yes".\nBe brief.'}
    settings |= {"modules_to_save": ["embed_tokens", "lm_head"]} if lora else {}
    return language_model(*swift_run(sft_main, SftArguments, lora, **settings))


def swift_reward(lora):
    from swift import RLHFArguments, rlhf_main

    make_base(CHATML, pad=None)
    settings = {"rlhf_type": "rm", "template": "chatml"}
    model, tokenizer, ids = swift_run(rlhf_main, RLHFArguments, lora, **settings)
    return scorer(model, [*ids, tokenizer.pad_token_id]) | {"chat": ids}


if __name__ == "__main__":
    root = Path(sys.argv[1]).absolute()
    for name in sys.argv[2:]:
        (root / name).mkdir(parents=True)
        os.chdir(root / name)
        function, _, tuning = name.replace("-", "_").rpartition("_")
        Path("truth.json").write_text(json.dumps(globals()[function](lora=tuning == "lora")))
