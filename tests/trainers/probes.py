"""What is compared between a trainer's model and unshard's. Both sides run this code."""

import torch

CHAT = [{"role": "user", "content": "Is <a> it?"}, {"role": "assistant", "content": "It is."}]


def chat_ids(tokenizer):
    text = tokenizer.apply_chat_template(CHAT, tokenize=False)
    return tokenizer(text, add_special_tokens=False).input_ids


def logits(model, ids):
    """Those of the last token, which depend on all others. A classifier gives its score."""
    with torch.no_grad():
        found = model.eval()(input_ids=torch.tensor([ids]), use_cache=False).logits[0]
    return (found[-1] if found.ndim == 2 else found).tolist()


def stops(model, tokenizer):
    """The added tokens after which `generate` stops, found by forcing each one."""

    def stops_at(token):
        options = {"max_new_tokens": 2, "prefix_allowed_tokens_fn": lambda *_: [token]}
        return model.eval().generate(input_ids=torch.tensor([[5, 6]]), **options).shape[1] == 3

    return [token for token in sorted(tokenizer.added_tokens_decoder) if stops_at(token)]
