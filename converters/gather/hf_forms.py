"""Choose among the forms in which repositories of one family store the same model.

Some repositories repeat the embedding and the head inside each MTP layer, and some do not. Some
stack the experts, and some store them one by one. A spec's `hf_forms` has a switch for each such
choice. No config shows the choice, so it is read from the names of a repository's tensors.
"""

import logging
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from unshard.arch import Spec, UnshardError
from unshard.arch.language import linking
from unshard.arch.language.data import FrozenDict
from unshard.arch.language.variants import with_language as with_language_spec
from unshard.converters.configs.hf_config import Config, with_language

log = logging.getLogger(__name__)
HfForm = Mapping[str, bool]
"""The state of each switch. Each name in a spec's `mtp_copies` is a switch too."""
_RECORDED = "hf_form"
_LAYER_PREFIX = re.compile(r".*?\.\d+\.")


class _Switch(NamedTuple):
    name: str
    only_on: set[str]
    """The HF tensors that the model has only if the switch is on."""
    only_off: set[str]


def form_of(spec: Spec) -> HfForm:
    """Return the form that a spec's rules give. For a registered spec, that is the usual form."""
    return dict.fromkeys(spec.language.mtp_copies, True) | spec.language.hf_forms


def in_form(spec: Spec, form: HfForm) -> Spec:
    """Return the spec with these switches set."""
    if not form:
        return spec
    switches = FrozenDict({**spec.language.hf_forms, **form})
    return with_language_spec(spec, spec.language.model_copy(update={"hf_forms": switches}))


def recorded_form(spec: Spec) -> dict[str, list[str]]:
    """Return the setting with which `to-megatron` tells `convert` the switches that are on."""
    form = form_of(spec)
    return {_RECORDED: [name for name, on in form.items() if on]} if form else {}


def choose_form(
    spec: Spec, config: Config, listings: Sequence[Collection[str]], settings: Mapping[str, Any]
) -> HfForm:
    """Return the form to give a model.

    Each of `listings` has the names of the tensors in a repository. For each switch, the first
    listing that shows its state decides. After those come the run's `settings`, and the usual form.
    """
    form = dict(form_of(spec))
    if isinstance(recorded := settings.get(_RECORDED), list):
        form = {name: name in recorded for name in form}
    if any(listings):
        for switch in _switches(spec, config):
            shown = (_state_in(names, switch) for names in listings)
            form[switch.name] = next((on for on in shown if on is not None), form[switch.name])
    log.debug("The form of the Hugging Face model is %s.", form)
    return form


def mtp_copies_in_form(spec: Spec, config: Config) -> dict[str, str]:
    """Return the copies that the MTP layers have in the spec's form, each with its role."""
    wanted = tuple(f".{name}" for name in spec.language.mtp_copies if form_of(spec)[name])
    copies = linking.mtp_copies(spec, config)
    return {name: role for name, role in copies.items() if name.endswith(wanted)}


def optional_tensors(spec: Spec, config: Config) -> set[str]:
    """Return the HF tensors that a repository may lack, because the model never reads them."""
    switches = _switches(spec, config)
    return {name for switch in switches if not switch.only_off for name in switch.only_on}


def _switches(spec: Spec, config: Config) -> Iterator[_Switch]:
    language = spec.language
    if language.mtp and not spec.mtp_layers(config):
        # Some configs do not count their MTP layers.
        config = with_language(config, spec, **{language.mtp_count: 1})

    def hf_names(switch: str, on: bool) -> set[str]:
        return {link.hf for link in linking.sample(in_form(spec, {switch: on}), config) if link.hf}

    try:
        for name in form_of(spec):
            if name in language.mtp_copies:
                copies = linking.mtp_copies(spec, config)
                yield _Switch(name, {copy for copy in copies if copy.endswith(f".{name}")}, set())
            else:
                on, off = hf_names(name, True), hf_names(name, False)
                yield _Switch(name, on - off, off - on)
    except UnshardError:
        return  # The config is faulty, which making the model's links will report.


def _state_in(names: Collection[str], switch: _Switch) -> bool | None:
    """Return the switch's state in a repository, or `None` if these names do not show it."""
    if any(name in names for name in switch.only_on):
        return True
    if switch.only_off:
        return False if any(name in names for name in switch.only_off) else None
    # The optional tensors are absent. That counts only if the rest of their layers is there.
    layers = tuple({found[0] for found in map(_LAYER_PREFIX.match, switch.only_on) if found})
    return False if any(name.startswith(layers) for name in names) else None
