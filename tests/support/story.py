"""A tiny model that really learns a short story, for checks that need a trained model."""

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

STORY = "a tall grey heron stood in the cold pond and waited for one small fish to swim by " * 3
_VOCABULARY = 32


def tokenizer():
    words = ["<unk>", "<s>", "</s>", *sorted(set(STORY.split()))]
    words += [f"<spare{number}>" for number in range(_VOCABULARY - len(words))]
    inner = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "<unk>"))
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=inner, bos_token="<s>", eos_token="</s>")


def training(steps=10):
    """Yields the model after each `steps` steps. It knows the story from the third time on."""
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 4, "head_dim": 8}
    config = LlamaConfig(vocab_size=_VOCABULARY, num_hidden_layers=1, **sizes)
    torch.manual_seed(0)
    model, ids = LlamaForCausalLM(config), torch.tensor([tokenizer()(STORY)["input_ids"]])
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    while True:
        for _ in range(steps):
            optimizer.zero_grad()
            model(ids, labels=ids).loss.backward()
            optimizer.step()
        yield model
