"""Recognise an embedding model, whose output is its last hidden state and which has no head."""

from dataclasses import replace

from unshard.arch.names import transformers
from unshard.converters.configs.hf_config import Config, class_of, is_tied
from unshard.converters.gather.gatherer import Contents
from unshard.converters.hf_model import HfModel


def as_embedding_model(model: HfModel, checkpoint: Contents, stated: Config) -> HfModel:
    """Give a model its family's class without a head, if it was trained or published without one.

    A missing head alone is no evidence, because a file may be lost. The evidence is ms-swift's
    `task_type`, such a class in the `stated` config, or names without the prefix `model.`.
    A tied model needs nothing: its embedding serves as a head.
    """
    spec, head = model.spec, model.roles.get("lm_head")
    if not spec or head is None or head in model.tensors or is_tied(model.config, spec):
        return model
    headless_class, catalogue = f"{spec.classes}Model", checkpoint.catalogue
    bare_embedding = model.roles["embedding"].partition(".")[2]
    is_meant = (
        catalogue.settings.get("task_type") == "embedding"
        or class_of(stated) == headless_class
        or any(bare_embedding in source.catalogue.tensors for source in checkpoint.with_base)
    )
    if not (is_meant and transformers.has_class(headless_class)):
        return model
    roles = {role: name for role, name in model.roles.items() if role != "lm_head"}
    return replace(model, roles=roles, config=model.config | {"architectures": [headless_class]})
