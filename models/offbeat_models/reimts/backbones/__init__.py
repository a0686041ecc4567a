"""The encoders that ReIMTS can wrap. All read observed cells, and none lets a query change anything."""

from offbeat_models.reimts.backbones.base import Backbone
from offbeat_models.reimts.backbones.grafiti import GraFITi
from offbeat_models.reimts.backbones.gru_d import GRUD
from offbeat_models.reimts.backbones.kafnet import KAFNetBackbone
from offbeat_models.reimts.backbones.mtan import MTAN
from offbeat_models.reimts.backbones.primenet import PrimeNet
from offbeat_models.reimts.backbones.raindrop import Raindrop
from offbeat_models.reimts.backbones.timecheat import TimeCHEAT

BACKBONES: dict[str, type[Backbone]] = {
    "grafiti": GraFITi,
    "mtan": MTAN,
    "gru-d": GRUD,
    "primenet": PrimeNet,
    "timecheat": TimeCHEAT,
    "raindrop": Raindrop,
    "kafnet": KAFNetBackbone,
}
