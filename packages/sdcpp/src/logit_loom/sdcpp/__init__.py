"""The stable-diffusion.cpp image backend."""

from .model import Sdcpp
from .probing import Device, Probe, probe

__all__ = ["Device", "Probe", "Sdcpp", "probe"]
