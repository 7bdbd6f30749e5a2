"""The tokenizer classes that do not run `tokenizer.json` alike in transformers 4 and 5."""

GENERIC = "PreTrainedTokenizerFast"
"""In transformers 4 and 5, this class runs `tokenizer.json` just as the file is."""
ONLY_IN_5 = "TokenizersBackend", "Qwen3_5Tokenizer"
WANTS_SENTENCEPIECE = {"LlamaTokenizer": "left", "T5Tokenizer": "right"}
"""In transformers 4, these classes ignore `tokenizer.json` if `add_prefix_space` is set.

The value is the side that each class pads on.
"""
REBUILDS_POST_PROCESSOR = "Llama", "CodeLlama", "Gemma", "Cohere", "GPTNeoX"
"""In transformers 4, these tokenizers take `add_bos_token` and `add_eos_token` over the file."""
LOSES_SPECIAL_TOKENS = "GPTNeoXTokenizer"
"""transformers 5 gives this class a post-processor of its own, without special tokens."""
READS_LEGACY = "LlamaTokenizer"
"""This class builds its pre-tokenizer anew from the setting `legacy`."""
