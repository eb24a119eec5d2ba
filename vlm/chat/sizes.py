"""Which geometry an image gets, from the checkpoint, the engine's options and the request."""

from vlm.config import EngineConfig
from vlm.errors import ConfigError, RequestError
from vlm.media.geometry import ImageGeometry
from vlm.vision.settings import PARAM


class Sizes:
    """`geometry` is the checkpoint's under `max_image_edge`. The engine has set memory aside for its largest tile."""

    def __init__(self, config: EngineConfig, geometry: ImageGeometry | None) -> None:
        self._default = geometry
        try:
            self._default = self.for_request(config.mm_processor_kwargs, more_tiles=config.max_image_edge is None)
        except RequestError as error:
            raise ConfigError(str(error)) from None

    def for_request(self, settings: object, more_tiles: bool = False) -> ImageGeometry | None:
        if settings is None or settings == {}:
            return self._default
        if self._default is None:
            raise RequestError(f"{PARAM} is given, but this model takes no images", PARAM)
        return self._default.with_settings(settings, more_tiles)
