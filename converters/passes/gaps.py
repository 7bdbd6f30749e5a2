"""Saying what an assembled model still lacks, and where the user can get it."""

from collections.abc import Iterator
from fnmatch import fnmatchcase

from unshard.arch.errors import listing
from unshard.converters.configs.hf_config import is_tied
from unshard.converters.gather.gatherer import Contents
from unshard.converters.gather.to_hf import missing, part_gaps
from unshard.converters.hf_model import HfModel
from unshard.converters.passes.assemble import freezable_part


def gaps(model: HfModel, own: Contents, syncs_weights: bool = False) -> Iterator[str]:
    """Yield a message for each thing that the model lacks."""
    if own.lacks_base:
        yield (
            "the checkpoint holds LoRA adapters but not the weights that they adapt. Give the "
            "base model with --base, to `verify` as well as to `convert`. To write the adapter "
            "alone, use `convert --lora adapter`."
        )
    elif own.catalogue.frozen and own.base is None:
        yield (
            f"the run froze {listing(sorted(own.catalogue.frozen), 2)}, and did not save "
            "that. Give the model that it started from with --base."
        )
    elif model.spec and model.link_table:
        spared = (*model.spec.unsaved, *model.spec.language.unsaved) if syncs_weights else ()
        yield from part_gaps(model.spec, model.config, model.tensors, spared)
        tied = is_tied(model.config, model.spec) or "lm_head" not in model.roles
        absent = [
            link
            for link in model.link_table.links
            if link.hf and link.hf not in model.tensors and not (tied and link.role == "lm_head")
            if not any(fnmatchcase(link.hf, glob) for glob in spared)
            if link.hf not in own.present or _lacks_source(own, link.megatron)
        ]
        way_out = "Check the config, and that the checkpoint was copied whole."
        if own.catalogue.only_trained and own.base is None:
            way_out = "If the run froze those weights and left them out, give its base with --base."
        elif [link.role for link in absent] == ["lm_head"]:
            way_out = "If the run tied it to the embedding, set tie_word_embeddings to true."
            way_out += f" For an embedding model, set architectures to {model.spec.classes}Model."
        elif all(freezable_part(model.spec, link.hf, [link]) for link in absent):
            way_out += " If the run froze that part and did not save it, give --base."
        yield from missing(absent, bool(own.producer_spec) and own.base is None, way_out)
    elif own.base is None and _left_frozen_out(model, own):
        yield (
            "the run left its frozen weights out of the save. Give the model that it started from "
            "with --base."
        )
    elif not model.tensors:
        yield "the checkpoint holds no tensors. Use another save."


def _left_frozen_out(model: HfModel, own: Contents) -> bool:
    """Tell whether a save lacks its frozen weights, as far as that shows without a spec."""
    catalogue, embedding = own.catalogue, model.roles.get("embedding")
    lacks_embedding = embedding is not None and embedding not in model.tensors
    return catalogue.excludes_frozen or (catalogue.only_trained and lacks_embedding)


def _lacks_source(own: Contents, name: str) -> bool:
    """Tell whether a Megatron tensor is absent. Others may still fill part of its HF tensor."""
    return (
        bool(own.producer_spec)
        and name not in own.catalogue.tensors
        and name not in own.body
        and not own.adapter_only
    )
