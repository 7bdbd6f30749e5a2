import pytest


@pytest.fixture(scope="session")
def hf():
    from support import hf_models

    return hf_models


@pytest.fixture(scope="session")
def judging():
    from support import lora_judging

    return lora_judging


@pytest.fixture
def base(tmp_path):
    return tmp_path / "base"


@pytest.fixture
def adapter(tmp_path):
    return tmp_path / "peft"


@pytest.fixture
def train(hf, tmp_path):
    """Write `base/`, PEFT's `peft/` and verl's `shards/`, and return the adapted model."""

    def run(family="llama", config=None, hf_class=None, **lora):
        model = hf.tiny(family, hf_class, **config or {})
        model.save_pretrained(tmp_path / "base")
        model = hf.adapted(model, **lora)
        model.save_pretrained(tmp_path / "peft")
        hf.save_alone(model.state_dict(), tmp_path / "shards", model.config)
        model.peft_config["default"].save_pretrained(tmp_path / "shards" / "lora_adapter")
        return model

    return run
