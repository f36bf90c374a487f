"""Encoded prompts, kept so that a fork or another seed need not encode them again."""

from collections import deque
from weakref import WeakValueDictionary

from .backend import Conditioning, ImageModel, Scene
from .inputs import Inputs
from .plans import ImagePlan
from .receipts import InputRecord

_RECENT = 4


class Conditionings:
    """Has the last few, and any that a checkpoint in memory still holds."""

    def __init__(self, model: ImageModel) -> None:
        self._model = model
        self._alive: WeakValueDictionary[object, Conditioning] = WeakValueDictionary()
        self._recent: deque[Conditioning] = deque(maxlen=_RECENT)

    def get(
        self, plan: ImagePlan, inputs: Inputs, record: InputRecord
    ) -> tuple[Conditioning, bool]:
        """The plan's conditioning under the present LoRAs, and whether it had to be computed."""
        assert plan.width is not None
        assert plan.height is not None
        negative = plan.negative_prompt if plan.guided else None
        scene = Scene(plan.prompt, negative, plan.width, plan.height, plan.distilled_guidance)
        key: tuple[object, ...] = scene, record.references, record.loras
        scene = scene._replace(references=inputs.references)
        if self._model.info.topology.inpainting:
            key += record.source, record.mask
            scene = scene._replace(source=inputs.source, mask=inputs.mask)
        known = self._alive.get(key)
        found = self._alive[key] = self._model.condition(scene) if known is None else known
        if not any(found is recent for recent in self._recent):
            self._recent.append(found)
        return found, known is None

    def clear(self) -> None:
        self._recent.clear()
        self._alive.clear()
