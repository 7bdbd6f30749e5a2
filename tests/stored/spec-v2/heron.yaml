# An invented family. No stack or module has a name that Megatron or transformers uses.
format_version: 2
name: heron
classes: Heron
derivable: false
defaults: {tie_word_embeddings: false}
values:
  num_hidden_layers: len(cell_kinds)
  wide: cell_kinds[layer] == 'wide'
layer_prefix: body.cells
renames: {decoder.layers: trunk.rings}
model:
  - {kind: embedding, megatron: lexicon, hf: body.lexicon}
  - {kind: norm, megatron: trunk.last_scale, hf: body.scale}
  - {kind: head, megatron: readout, hf: speak}
layer:
  - {kind: norm, megatron: scale, hf: scale}
  - kind: fused
    megatron: braid.fan_out
    sections: {pitch: 4, tone: 8 if wide else 6, beat: 2}
    keyed: true
    bias: true
    modules:
      - {hf: braid.beat_and_pitch, sections: [beat, pitch], groups: 2}
      - {hf: braid.tone, sections: [tone]}
  - {kind: linear, megatron: braid.fan_in, hf: braid.out, shape: [hidden_size, 10], cut: row}
parts:
  - name: ears
    config: ear_config
    megatron: ears
    hf: body.ears
    spec:
      name: heron_ears
      classes: ""
      model:
        - kind: stack
          megatron: coils
          hf: turns
          count: turns
          rules:
            - {kind: linear, megatron: drum, hf: drum, shape: [width, 3], cut: column}
  - {name: crest, megatron: crest, hf: body.crest}
namings:
  - producers: [swift]
    renames: {braid: plait}
