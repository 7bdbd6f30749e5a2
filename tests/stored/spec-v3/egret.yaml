# An invented family that uses what version 3 of the format added.
format_version: 3
name: egret
classes: Egret
derivable: false
defaults: {tie_word_embeddings: false, num_experts: 2}
values:
  routed: layer in numbers(routed_layers)
  table_rows: sum(primes(table_base, 2))
hf_forms: {has_spare: false}
unsaved: [model.table.*]
mtp_lists: [layer_kinds]
producers: [egret-trainer]
model:
  - {kind: embedding, megatron: embedding.word_embeddings, hf: model.embed_tokens}
  - {kind: head, megatron: output_layer, hf: lm_head}
  - {kind: blocks, megatron: table, hf: "model.table.{block}", shape: [table_rows, 2], count: 5}
  - {kind: direct, megatron: decay, hf: model.decay, shape: [2], padded_to: 4, cut: column}
  - {kind: direct, megatron: mixer, hf: model.mixer, shape: [2], model_dtype: true}
  - {kind: direct, megatron: spare, hf: model.spare, shape: [2], when: has_spare}
  - {kind: joined, megatron: a, followed_by: [b], hf: model.rows, shape: [2, 3]}
  - {kind: joined, megatron: c, followed_by: [d], hf: model.columns, shape: [2, 3], along: columns}
  - {kind: joined, megatron: e, followed_by: [f], hf: model.stack, shape: [2, 3], along: stack}
layer:
  - {kind: direct, megatron: query, hf: "/model.queries.{layer + 1}", shape: [2]}
  - kind: fused
    megatron: mix
    sections: {value: 2, gate: 6}
    groups: 2
    keep_dtype: true
    modules:
      - {hf: value, sections: [value]}
      - {hf: gate, sections: [gate], repeated: 3}
  - {kind: experts, megatron: mlp.text_layer.experts, hf: experts, width: 2, first: 2, when: routed}
  - kind: stacked_experts
    megatron: mlp.image_layer.experts
    gate: w13
    up: w13
    down: w2
    width: 2
    hidden: 3
    alternating: true
    when: routed
parts:
  - {name: eye, megatron: eye, hf: model.eye, keep_dtype: [lens]}
