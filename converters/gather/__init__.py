"""Turn what a source stored into whole tensors under Hugging Face's names, and back.

`gatherer.gather` is the way in. For a Megatron model, it takes these steps:

1. `producers.detect` decides whose form of the family the tensors have.
2. `ranks.join_ranks` joins the shards of rank files or of a running model, with `cuts.Joiner`. For
   a distributed checkpoint, `dist_keys.from_keys` takes the stacked layers and experts apart.
3. `unwrap.unwrap` sets any LoRA factors aside, and removes the wrappers' names.
4. `find_heads.take_heads` sets the language head and any value head aside.

`to_hf.hf_tensors` then checks every shape, and `link_table.LinkTable.to_hf` moves the rows into
Hugging Face's tensors. `from_hf` and `dist_keys.to_keys` go the other way.

Nothing here reads a weight. Every step only rearranges the pieces of lazy tensors, as the links of
the family's spec direct.
"""
