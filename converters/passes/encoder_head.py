"""Give an encoder, such as BERT, the classifier class that its run trained.

A decoder's classifier has one matrix, `score`, which `choose_head` handles. An encoder's head has
several layers, whose names depend on the class, so they stay among the tensors of the body.
"""

from unshard.arch import UnshardError
from unshard.arch.errors import listing
from unshard.arch.language.spec import CLASS_ENDINGS, HeadKind
from unshard.arch.names.tensor_names import ClassTensors, class_tensors, classes_of, pattern_of
from unshard.arch.names.transformers import has_class
from unshard.converters.configs.hf_config import Config, class_of, head_of_class, with_head
from unshard.converters.gather.gatherer import Contents
from unshard.converters.request import Request
from unshard.converters.tensors.lazy import Tensors

_KINDS: tuple[HeadKind, ...] = "sequence", "token"
_TASKS: dict[object, HeadKind] = {"SEQ_CLS": "sequence", "TOKEN_CLS": "token"}
_ROLES: dict[object, HeadKind] = {"reward": "sequence", "critic": "token"}


def as_classifier(checkpoint: Contents, request: Request) -> Config | None:
    """Return a config that names the classifier whose head the checkpoint holds, if it holds one.

    The config is often that of the base, which has another head or none. The base's tensors are
    made to fit the classifier too.
    """
    config, stated = request.config, class_of(request.config)
    has_own_code = "auto_map" in config or (stated and not has_class(stated))
    if request.spec or request.head == "lm" or has_own_code or checkpoint.heads.tensors:
        return None
    names = {head_of_class(name): name for name in classes_of(config.get("model_type"))}
    fitting = {
        kind: tensors
        for kind in _KINDS
        if kind in names and (tensors := class_tensors(names[kind], config))
        if _holds_head(checkpoint, tensors, request)
    }
    if not fitting:
        return None
    kind = _kind(checkpoint, fitting, request)
    if checkpoint.base:
        checkpoint.base.body = _for_classifier(checkpoint.base.body, fitting[kind])
    labels = _labels(checkpoint.body, fitting[kind])
    return with_head(config, None, kind, labels) | {"architectures": [names[kind]]}


def _holds_head(checkpoint: Contents, classifier: ClassTensors, request: Request) -> bool:
    """Tell whether the checkpoint has this classifier's head, and no other."""
    held = {name for name in checkpoint.body if not name.startswith(classifier.body)}
    if not (held <= classifier.known and any(name.endswith(".weight") for name in held)):
        return False
    stated = class_tensors(class_of(request.config), request.config)
    if stated == classifier:
        # An adapter may replace its base's head with one that has other labels.
        return checkpoint.adapter_only or request.head is not None
    return stated is None or not held <= stated.known


def _kind(
    checkpoint: Contents, fitting: dict[HeadKind, ClassTensors], request: Request
) -> HeadKind:
    """Choose between the two classifiers, whose heads have the same names in some families."""
    task = request.lora_settings.fields.get("task_type")
    if asked := request.head or _TASKS.get(str(task)):
        if asked not in fitting:
            raise UnshardError(
                f"a {asked} classification head was asked for, but the checkpoint has the head of "
                f"a {next(iter(fitting))} classifier. Give `--head {next(iter(fitting))}`."
            )
        return asked
    held = {pattern_of(name) for name in checkpoint.body if name.endswith(".weight")}
    exact = [
        kind
        for kind, tensors in fitting.items()
        if held <= tensors.known
        if all(name in held for name in tensors.required if name.endswith(".weight"))
    ]
    kinds = exact or list(fitting)
    if len(kinds) == 1:
        return kinds[0]
    if request.role in _ROLES:
        return _ROLES[request.role]
    if _labels(checkpoint.body, fitting["sequence"]) == 1:
        return "sequence"  # A token classifier's loss needs at least two labels.
    raise UnshardError(
        f"the checkpoint has a classifier's head, but the config's class is "
        f"{class_of(request.config)}, and the names fit both "
        f"{listing(CLASS_ENDINGS[kind] for kind in kinds)}. Choose with `--head sequence` or "
        "`--head token`."
    )


def _labels(body: Tensors, classifier: ClassTensors) -> int:
    """Return the rows of the head's last layer. The layers before it are square."""
    shapes = (t.shape for name, t in body.items() if not name.startswith(classifier.body))
    matrices = [shape for shape in shapes if len(shape) == 2]
    shape = min(matrices, key=lambda shape: shape[0] == shape[1], default=(0,))
    if not 0 < shape[0] <= 1 << 20:
        raise UnshardError("the classifier's head has no matrix of [labels, hidden size].")
    return shape[0]


def _for_classifier(base: Tensors, classifier: ClassTensors) -> Tensors:
    """Return a base's tensors under the classifier's names, without the base's own head."""
    named = {new: base[old] for old, new in classifier.loaded_as(base).items()}
    return {
        name: tensor
        for name, tensor in named.items()
        if name.startswith(classifier.body) or name in classifier.known
    }
