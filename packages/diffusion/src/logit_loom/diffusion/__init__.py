"""Image plans, checkpoints and receipts, the backend protocol, and the one image loop."""

from .backend import (
    Adaptable,
    Applied,
    Conditioning,
    Evaluation,
    ImageModel,
    ImageModelInfo,
    ImageTopology,
    Lora,
    Scene,
)
from .checkpoints import ImageCheckpoint
from .generation import ImageGeneration
from .interventions import Blend, ChannelBias, Scale
from .loom import ImageLoom
from .plans import ImagePlan
from .png import read_receipt
from .receipts import ImageReceipt
from .replay import ImageReplay
from .schedules import Schedule
from .sheets import contact_sheet
from .stages import ImageStage, ImageStep

__all__ = [
    "Adaptable",
    "Applied",
    "Blend",
    "ChannelBias",
    "Conditioning",
    "Evaluation",
    "ImageCheckpoint",
    "ImageGeneration",
    "ImageLoom",
    "ImageModel",
    "ImageModelInfo",
    "ImagePlan",
    "ImageReceipt",
    "ImageReplay",
    "ImageStage",
    "ImageStep",
    "ImageTopology",
    "Lora",
    "Scale",
    "Scene",
    "Schedule",
    "contact_sheet",
    "read_receipt",
]
