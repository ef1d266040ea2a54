"""NVFlare's classes that ccwf understands, with their arguments from version 2.4 to 2.9."""

from .accessories import ACCESSORIES
from .filters import FILTER_KINDS
from .models import MODEL_HANDLERS
from .trainers import TRAINERS
from .workflows import WORKFLOWS

KINDS = WORKFLOWS | TRAINERS | MODEL_HANDLERS | FILTER_KINDS | ACCESSORIES
