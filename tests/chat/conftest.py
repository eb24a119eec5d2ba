import functools

import pytest

from vlm.chat.builder import PromptBuilder
from vlm.config import EngineConfig
from vlm.models import image_geometry, resolve_model


@pytest.fixture(scope="session")
def builder_for():
    @functools.cache
    def make(model, **options):
        config = EngineConfig.from_options(model=model, **options)
        spec = resolve_model(config)
        return PromptBuilder(config, spec, image_geometry(spec, config.max_image_edge))

    return make
